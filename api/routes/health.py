"""The health checks."""

from fastapi import APIRouter

from queue_service.api.http import schemas
from queue_service.api.services import ServicesDep
from queue_service.kafka.errors import KafkaUnavailableError
from queue_service.ledger.db.database import check_version

router = APIRouter(tags=["service"])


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
