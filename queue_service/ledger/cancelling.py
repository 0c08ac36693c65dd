"""Cancel a request, wherever it is."""

from queue_service.ledger import admission, endings, statuses
from queue_service.ledger.database import Database


async def cancel(database: Database, tenant: str, request_id: str) -> None:
    """One that has ended stays as it is. One that is not here yet is cancelled as it arrives."""
    while (seq := await statuses.seq_of(database, tenant, request_id)) is None:
        if await admission.forestall(database, tenant, request_id, "cancelled"):
            return
    await endings.cancel(database, [seq])
