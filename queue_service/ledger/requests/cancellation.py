"""Cancel one request or a group of them."""

from queue_service.ledger.db.database import Database
from queue_service.ledger.queue import admission, completion
from queue_service.ledger.requests import statuses
from queue_service.protocol import ids

_UNFINISHED = "SELECT seq FROM ledger.queue WHERE seq = ANY ($1)"

_OF_CANCELLED_BATCHES = """
    SELECT seq FROM ledger.requests WHERE seq = ANY ($1)
      AND (SELECT cancelling_at FROM ledger.batches WHERE id = batch_id) IS NOT NULL
"""

# One snapshot, because admission replaces the tombstone with a result.
_IS_CANCELLED = """
    SELECT FROM ledger.tombstones WHERE id = $1 AND tenant = $2 AND kind = 'cancelled'
    UNION ALL
    SELECT FROM ledger.requests r JOIN ledger.results x USING (seq)
    WHERE id = $1 AND (r.tenant = $2 AND status = 'cancelled') IS TRUE
"""


async def cancel(database: Database, tenant: str, request_id: str) -> None:
    """Cancel a request unless it has ended. One still on Kafka is cancelled on arrival."""
    while (seq := await statuses.seq_of(database, tenant, request_id)) is None:
        if await admission.write_tombstone(database, tenant, request_id, "cancelled"):
            return
    await completion.cancel(database, [seq])


async def is_cancelled(database: Database, tenant: str, request_id: str) -> bool:
    """Return whether a request is cancelled, even if it is not admitted yet."""
    return bool(await database.fetch(_IS_CANCELLED, ids.to_uuid(request_id), tenant))


async def cancel_group(database: Database, seqs: list[int]) -> tuple[int, list[int]]:
    """Cancel requests. Return how many were cancelled, and those left for another call, in order.

    It waits for the first locked row while holding no other lock, so every call makes progress. The
    lines of a cancelled batch get the batch's error, and are not counted again.
    """
    if lines := {row["seq"] for row in await database.fetch(_OF_CANCELLED_BATCHES, seqs)}:
        await completion.stop_lines(database, lines, "cancelled")
        seqs = [seq for seq in seqs if seq not in lines]
    if (count := await completion.cancel_unless_locked(database, seqs)) == len(seqs):
        return count, []
    unfinished = {row["seq"] for row in await database.fetch(_UNFINISHED, seqs)}
    busy = [seq for seq in seqs if seq in unfinished]
    return count + await completion.cancel(database, busy[:1]), busy[1:]
