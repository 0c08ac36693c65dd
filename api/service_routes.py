"""The routes about the service itself: models, the fleet and probes."""

from fastapi import APIRouter

from queue_service.acceptance import choose_model
from queue_service.api import schemas
from queue_service.api.auth import ADMIN_ONLY
from queue_service.api.services import Using
from queue_service.kafka.connection import KafkaUnavailableError
from queue_service.ledger import fleet, pauses
from queue_service.ledger.database import check_version
from queue_service.pausing import Pause
from queue_service.settings import ModelSettings

router = APIRouter(tags=["service"])


@router.get("/v1/models")
async def list_models(services: Using) -> schemas.Models:
    return schemas.Models(data=[schemas.Model(id=name) for name in services.settings.model_names])


@router.get("/v1/models/{name:path}")
async def get_model(name: str, services: Using) -> schemas.Model:
    return schemas.Model(id=choose_model(name, services.settings))


@router.get("/v1/fleet", dependencies=[ADMIN_ONLY])
async def get_fleet(services: Using) -> schemas.Fleet:
    """Each model's backlog and replicas, and why its queue is not moving. Needs an admin key."""
    backlog = await fleet.backlog(services.database)
    everyone = await fleet.replicas(services.database)
    paused = await pauses.overlapping(services.database, pauses.Scope())
    stalled = await pauses.stalled_models(services.database) if paused else set()
    models = []
    for name in dict.fromkeys([*services.settings.model_names, *backlog]):
        pools = [model for model in services.settings.models if model.name == name]
        replicas = [schemas.FleetReplica(**r) for r in everyone if r["model"] == name]
        queued, running = backlog.get(name, (0, 0))
        model = schemas.FleetModel(
            name=name,
            queued=queued,
            running=running,
            desired_replicas=sum(pool.replicas.desired for pool in pools),
            blocked_reason=_pause_reason(name, paused, stalled) or _blocked_reason(pools, replicas),
            replicas=replicas,
        )
        models.append(model)
    return schemas.Fleet(models=models, pauses=paused)


@router.get("/healthz")
async def is_alive() -> schemas.Probe:
    """200 while the process runs."""
    return schemas.Probe()


@router.get("/readyz")
async def is_ready(services: Using) -> schemas.Probe:
    """200 when Kafka has the intake topics and Postgres has the ledger."""
    ends = await services.barrier.ends()
    if missing := set(services.settings.kafka.intake_topics) - {topic for topic, _ in ends}:
        raise KafkaUnavailableError(f"Kafka lacks {sorted(missing)}; run `queue-service migrate`")
    await check_version(services.database)
    return schemas.Probe()


def _pause_reason(model: str, paused: list[Pause], stalled: set[str]) -> str | None:
    for pause in paused:
        if pause.model in (None, model) and not (pause.tenant or pause.source or pause.batch):
            names = f"--model {model}" if pause.model else "--all"
            return f"The model is paused. `queue-service resume {names}` lifts the pause."
    return "All of its unfinished requests are paused." if model in stalled else None


def _blocked_reason(pools: list[ModelSettings], replicas: list[schemas.FleetReplica]) -> str | None:
    if any(replica.state == "ready" for replica in replicas):
        return None
    if not pools:
        return "The settings have no such model. Its requests wait until they do."
    if not any(pool.replicas.desired for pool in pools):
        return "The settings ask for no replicas."
    if error := next((replica.error for replica in replicas if replica.error), None):
        return error
    if replicas:
        return f"No replica is ready: {replicas[0].name} is {replicas[0].state}."
    if any(pool.accelerator for pool in pools):
        return "No replica is running. It needs `queue-service workers`, and a free accelerator."
    return "No replica is running. It needs `queue-service workers`."
