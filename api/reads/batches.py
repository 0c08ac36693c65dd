"""Find a tenant's batch, for every route that takes a batch id."""

from queue_service.base import wording
from queue_service.ledger.batches import batches
from queue_service.ledger.batches.batches import BatchReport
from queue_service.ledger.db.database import Database
from queue_service.protocol.envelope import RefusedError


async def find_batch(database: Database, tenant: str, batch_id: str) -> BatchReport:
    """Return the batch, or raise a 404."""
    if (report := await batches.find(database, tenant, batch_id)) is None:
        message = f"There is no batch {wording.quoted(batch_id)} in the tenant {tenant!r}."
        raise RefusedError("batch_not_found", message, http_status=404)
    return report
