"""The routes about the service itself: its models and health checks."""

import hashlib

from fastapi import APIRouter

from queue_service.acceptance.rules import choose_model
from queue_service.api.http import schemas
from queue_service.api.services import ServicesDep
from queue_service.kafka.errors import KafkaUnavailableError
from queue_service.ledger.db.database import check_version
from queue_service.protocol.status import SIMULATED
from queue_service.settings import Settings

router = APIRouter(tags=["service"])


@router.get("/v1/models")
async def list_models(services: ServicesDep) -> schemas.Models:
    """List models.

    Returns the models in the service's settings, in OpenAI's format.
    """
    settings = services.settings
    return schemas.Models(data=[_model(name, settings) for name in settings.model_names])


@router.get("/v1/models/{name:path}")
async def get_model(name: str, services: ServicesDep) -> schemas.Model:
    """Get a model.

    Returns the model in OpenAI's format, or 404 if the settings don't have it.
    """
    return _model(choose_model(name, services.settings), services.settings)


def _model(name: str, settings: Settings) -> schemas.Model:
    pools = [pool for pool in settings.models if pool.name == name]
    weights = sorted({(pool.weights or "", pool.revision or "") for pool in pools})
    fingerprint = hashlib.sha256(repr(weights).encode()).hexdigest()[:16]
    if all(pool.engine.type == "simulated" and not pool.revision for pool in pools):
        fingerprint = SIMULATED
    return schemas.Model(id=name, is_default=name == settings.implied_model, fingerprint=fingerprint)


@router.get("/healthz")
async def is_alive() -> schemas.Probe:
    """Check liveness.

    Returns 200 while the process runs.
    """
    return schemas.Probe()


@router.get("/readyz")
async def is_ready(services: ServicesDep) -> schemas.Probe:
    """Check readiness.

    Returns 200 if Kafka has the intake topics and Postgres has the ledger, and 503 if not.
    """
    ends = await services.barrier.ends()
    if missing := set(services.settings.kafka.intake_topics) - {topic for topic, _ in ends}:
        raise KafkaUnavailableError(f"Kafka lacks {sorted(missing)}; run `queue-service migrate`")
    await check_version(services.database)
    return schemas.Probe()
