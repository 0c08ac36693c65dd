"""Cancel a request, wherever it is, or a group of them."""

from queue_service.ledger import admission, endings, statuses
from queue_service.ledger.database import Database

_UNFINISHED = "SELECT seq FROM ledger.queue WHERE seq = ANY ($1)"


async def cancel(database: Database, tenant: str, request_id: str) -> None:
    """One that has ended stays as it is. One that is not here yet is cancelled as it arrives."""
    while (seq := await statuses.seq_of(database, tenant, request_id)) is None:
        if await admission.forestall(database, tenant, request_id, "cancelled"):
            return
    await endings.cancel(database, [seq])


async def cancel_group(database: Database, seqs: list[int]) -> tuple[int, list[int]]:
    """Return how many were cancelled, and those that are left for another call, in order.

    The first that is busy is waited for, with no lock held, so that every call gets on.
    """
    if (count := await endings.cancel_unless_busy(database, seqs)) == len(seqs):
        return count, []
    unfinished = {row["seq"] for row in await database.fetch(_UNFINISHED, seqs)}
    busy = [seq for seq in seqs if seq in unfinished]
    return count + await endings.cancel(database, busy[:1]), busy[1:]
