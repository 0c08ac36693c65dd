"""Erasure and retention: delete every copy of a request, and keep only its id in a tombstone.

Locks are taken in the same order as in a completion: the queue row, a counter, the request's row,
and then its outbox entries. Once the request's row is locked nothing new can refer to it, so the
next statement, which has its own snapshot, sees everything that must be deleted.

Erasing a group differs, because a replica or a delivery locks many rows in any order. It takes only
unlocked rows, and waits only for counters.
"""

from datetime import datetime

from queue_service.ledger.db.database import RETENTION_LOCK, Database, fits, request_lock
from queue_service.ledger.db.notifier import ENDED, notify_requests
from queue_service.ledger.queue import admission, stopped_claims
from queue_service.ledger.queue.batch_counts import count_lines
from queue_service.ledger.queue.completion import NOTIFY_REPLICA
from queue_service.ledger.queue.counters import count_ended
from queue_service.ledger.queue.usage import METERED, meter
from queue_service.ledger.requests import statuses

GROUP = 500


# A request erased before it ends counts as cancelled, in its batch and its tenant's usage.
_UNQUEUE = f"""
    WITH gone AS (
        DELETE FROM ledger.queue WHERE seq = ANY ($1)
        RETURNING seq, flow, NULL::bigint AS tokens, {stopped_claims.SAVED_USAGE} AS usage, claim,
                  {NOTIFY_REPLICA}
    ), counted AS ({count_ended("gone")} RETURNING flow), ended AS MATERIALIZED (
        SELECT r.*, 'cancelled' AS status, usage, claim FROM gone, LATERAL (
            SELECT {METERED} FROM ledger.requests WHERE seq = gone.seq LIMIT 1
        ) r
    ), tallied AS ({count_lines("ended", after="counted")} RETURNING batch_id),
    metered AS ({meter("ended", after="tallied")}), noted AS ({stopped_claims.note("ended")})
    {notify_requests(ENDED, "ledger.requests WHERE seq = ANY ($1)")}
"""

# Delivery locks many rows of one kind, so two erasures must take the kinds in one order.
_DELETE_DELIVERIES = """
    DELETE FROM ledger.outbox
    WHERE id = ANY (ARRAY(SELECT id FROM ledger.outbox WHERE seq = $1 ORDER BY kind FOR UPDATE))
"""

_DELETE_IF_DELIVERED = """
    WITH settled (seqs) AS (
        SELECT ARRAY(
            SELECT unnest($1::bigint[]) EXCEPT SELECT seq FROM ledger.outbox WHERE seq = ANY ($1)
        )
    ), answers AS (
        DELETE FROM ledger.results WHERE seq = ANY ((SELECT seqs FROM settled)::bigint[])
    ), gone AS (
        DELETE FROM ledger.requests WHERE seq = ANY ((SELECT seqs FROM settled)::bigint[])
        RETURNING seq, id, tenant
    ), released AS (DELETE FROM ledger.key_reservations WHERE id = ANY (ARRAY(SELECT id FROM gone)))
    INSERT INTO ledger.tombstones (id, tenant, seq, kind, kept_until)
    SELECT id, tenant, seq, 'erased', now() + $2 * interval '1 second' FROM gone
    ON CONFLICT (id, tenant) DO UPDATE
    SET seq = excluded.seq, kind = excluded.kind, kept_until = excluded.kept_until
    RETURNING seq
"""

_LOCK_GROUP = f"""
    WITH given AS MATERIALIZED (
        SELECT seq, nth,
               (SELECT body FROM ledger.requests WHERE seq = g.seq) AS body,
               (SELECT response FROM ledger.results WHERE seq = g.seq) AS response,
               (SELECT true FROM ledger.results WHERE seq = g.seq) AS has_ended
        FROM unnest($1::bigint[]) WITH ORDINALITY AS g (seq, nth)
    ), sized AS MATERIALIZED (
        SELECT seq, has_ended, {fits("body", "nth")} AND {fits("response", "nth")} AS fits
        FROM given
    )
    SELECT seq FROM ledger.requests WHERE seq = ANY (
        ARRAY(SELECT seq FROM sized WHERE fits AND has_ended) || ARRAY(
            SELECT seq FROM ledger.queue WHERE seq = ANY (ARRAY(SELECT seq FROM sized WHERE fits))
            FOR UPDATE SKIP LOCKED
        )
    ) FOR UPDATE SKIP LOCKED
"""

_DELETE_UNLOCKED_DELIVERIES = """
    DELETE FROM ledger.outbox
    WHERE id = ANY (ARRAY(SELECT id FROM ledger.outbox WHERE seq = ANY ($1) FOR UPDATE SKIP LOCKED))
"""

_OLD = f"""
    WITH old AS MATERIALIZED (
        SELECT seq, finished_at, response,
               (SELECT body FROM ledger.requests r WHERE r.seq = x.seq) AS body
        FROM ledger.results x
        WHERE finished_at > coalesce($2::timestamptz, '-infinity')
          AND finished_at <= now() - $1 * interval '1 second'
        ORDER BY finished_at FETCH FIRST {GROUP} ROWS WITH TIES
    ), sized AS (
        SELECT seq, finished_at,
               {fits("body", "finished_at")} AND {fits("response", "finished_at")} AS fits
        FROM old
    )
    SELECT seq, finished_at FROM sized WHERE fits ORDER BY finished_at
"""

_KEPT = "SELECT seq FROM ledger.requests WHERE seq = ANY ($1)"
# A batch's files are written from its results, once the last line has ended.
_LOCK_ERASABLE = f"""
    {_KEPT} AND (SELECT ended_at IS NULL FROM ledger.batches WHERE id = batch_id) IS NOT TRUE
    FOR UPDATE SKIP LOCKED
"""

_DROP_TOMBSTONES = f"""
    DELETE FROM ledger.tombstones WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM ledger.tombstones WHERE kept_until <= now()
        ORDER BY kept_until LIMIT {GROUP} FOR UPDATE SKIP LOCKED
    ))
    RETURNING id
"""


async def erase(database: Database, tenant: str, request_id: str, *, keep_id: float) -> None:
    """Erase a request in any state. One that is still on Kafka is dropped on arrival."""
    while (seq := await statuses.seq_of(database, tenant, request_id)) is None:
        if await admission.write_tombstone(database, tenant, request_id, "erased", keep_id):
            return
    await _erase_one(database, seq, keep_id)


async def erase_group(
    database: Database, seqs: list[int], *, keep_id: float
) -> tuple[int, list[int]]:
    """Erase requests. Return how many were erased, and those left for another call, in order.

    It waits for the first locked row in a separate transaction, so every call makes progress.
    """
    async with database.transaction(request_lock(seqs[0])) as connection:
        held = [row["seq"] for row in await connection.fetch(_LOCK_GROUP, seqs)]
        await connection.execute(_UNQUEUE, held)
        await connection.execute(_DELETE_UNLOCKED_DELIVERIES, held)
        count = len(await connection.fetch(_DELETE_IF_DELIVERED, held, keep_id))
    if count == len(seqs):
        return count, []
    kept = {row["seq"] for row in await database.fetch(_KEPT, seqs)}
    if not (left := [seq for seq in seqs if seq in kept]):
        return count, []
    return count + await _erase_one(database, left[0], keep_id), left[1:]


async def _erase_one(database: Database, seq: int, keep_id: float) -> int:
    async with database.transaction(request_lock(seq)) as connection:
        await connection.execute(_UNQUEUE, [seq])
        await connection.execute("SELECT FROM ledger.requests WHERE seq = $1 FOR UPDATE", seq)
        await connection.execute(_DELETE_DELIVERIES, seq)
        return len(await connection.fetch(_DELETE_IF_DELIVERED, [seq], keep_id))


async def erase_old(
    database: Database, *, age: float, keep_id: float, after: datetime | None = None
) -> datetime | None:
    """Erase a group of the requests that ended `age` seconds ago and are no longer needed.

    Return the `after` for the next group, or None at the end. A sweep thus steps over those that
    must stay, however many they are.
    """
    if not (old := await database.fetch(_OLD, age, after)):
        return None
    async with database.transaction(RETENTION_LOCK) as connection:
        held = await connection.fetch(_LOCK_ERASABLE, [row["seq"] for row in old])
        await connection.execute(_DELETE_IF_DELIVERED, [row["seq"] for row in held], keep_id)
    reached: datetime = old[-1]["finished_at"]
    return reached


async def drop_old_tombstones(database: Database) -> int:
    """Delete a group of expired tombstones, and return how many."""
    return len(await database.fetch(_DROP_TOMBSTONES))
