"""Requests enter the ledger, in one transaction with intake's position in the log."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from queue_service import ids
from queue_service.acceptance import Request
from queue_service.kafka.topics import Partition, Position
from queue_service.ledger import endings
from queue_service.ledger.counters import add_to_counters
from queue_service.ledger.database import GROUP_BYTES, Database, columns
from queue_service.ledger.signals import READY

# One admission at a time: `seq` then grows in commit order, which paging relies on, and two
# intakes that hold the same ids can't deadlock.
_ADMISSION_LOCK = 0x7173_0001

EARLY_SECONDS = 30 * 86_400
"""The least time for which a cancel or an erase waits for a request that is still on Kafka."""

# Erasure swaps a request for a tombstone without the admission lock. One snapshot shows one or the
# other, whereas ON CONFLICT alone would miss a row that was deleted since the snapshot.
_ADMIT = f"""
    WITH given AS (
        SELECT * FROM unnest(
            $1::uuid[], $2::timestamptz[], $3::smallint[], $4::text[], $5::bytea[], $6::text[],
            $7::text[], $8::bytea[], $9::text[], $10::text[], $11::bytea[], $12::float8[],
            $13::uuid[]
        ) WITH ORDINALITY AS g (id, created_at, priority, tenant, fingerprint, custom_id,
                                webhook, metadata, model, url, body, expires_in, retry_of, place)
    ), fresh AS (
        INSERT INTO ledger.requests (id, created_at, priority, tenant, fingerprint, custom_id,
                                     webhook, metadata, model, url, body, expires_in, retry_of)
        SELECT id, least(created_at, now()), priority, tenant, fingerprint, custom_id,
               webhook, metadata, model, url, body, expires_in, retry_of
        FROM given
        WHERE id NOT IN (SELECT id FROM ledger.requests WHERE id = ANY ($1))
          AND (id, tenant) NOT IN (
              SELECT id, tenant FROM ledger.tombstones WHERE id = ANY ($1) AND kind = 'erased'
          )
        ORDER BY place
        ON CONFLICT (id) DO NOTHING
        RETURNING seq, id, created_at, priority, tenant, model, expires_in
    ), sound AS (
        SELECT * FROM fresh WHERE model IS NOT NULL
    ), queued AS (
        INSERT INTO ledger.queue (seq, rank, priority, model, expires_at)
        SELECT seq, seq, priority, model, created_at + expires_in * interval '1 second' FROM sound
    ), unwanted AS (
        DELETE FROM ledger.tombstones
        WHERE id = ANY ($1) AND kind = 'cancelled'
          AND (id, tenant) IN (SELECT id, tenant FROM fresh) IS TRUE
        RETURNING id
    ), counted AS ({add_to_counters("sound", +1)})
    SELECT seq, id, model FROM fresh WHERE model IS NULL OR id IN (SELECT id FROM unwanted)
    UNION ALL
    SELECT NULL, NULL, NULL
    FROM (SELECT DISTINCT model FROM sound) m, pg_notify('{READY}', m.model)
"""

_FORESTALL = """
    WITH admitted AS (SELECT FROM ledger.requests WHERE id = $1 AND tenant = $2),
    laid AS (
        INSERT INTO ledger.tombstones AS t (id, tenant, kind, kept_until)
        SELECT $1, $2, $3, now() + $4 * interval '1 second' WHERE NOT EXISTS (SELECT FROM admitted)
        ON CONFLICT (id, tenant) DO UPDATE
        SET kind = excluded.kind, kept_until = excluded.kept_until WHERE t.kind = 'cancelled'
    )
    SELECT FROM admitted
"""

_MOVE = """
    INSERT INTO ledger.positions AS p (topic, partition, generation, next_offset)
    SELECT * FROM unnest($1::text[], $2::int[], $3::text[], $4::bigint[])
    ON CONFLICT (topic, partition) DO UPDATE
    SET generation = excluded.generation, next_offset = excluded.next_offset
    WHERE (p.generation, p.next_offset) <> (excluded.generation, excluded.next_offset)
"""


async def admit(
    database: Database, requests: Sequence[Request], positions: Mapping[Partition, Position]
) -> None:
    """Store the requests that are new. Of two with one id, the earlier in `requests` wins."""
    firsts = {request.id: request for request in reversed(requests)}
    # Partitions come one after the other; the queue should follow the order of arrival.
    ordered = sorted((r for r in requests if firsts[r.id] is r), key=lambda r: r.created_at)
    *earlier, last = _groups(ordered)
    for group in earlier:
        await _admit_group(database, group, {})
    await _admit_group(database, last, positions)


def _groups(requests: list[Request]) -> list[list[Request]]:
    """Compressed records can be any size once read."""
    groups: list[list[Request]] = [[]]
    size = 0
    for request in requests:
        if size >= GROUP_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(request)
        size += len(request.body or b"")
    return groups


async def _admit_group(
    database: Database, requests: list[Request], positions: Mapping[Partition, Position]
) -> None:
    async with database.transaction(_ADMISSION_LOCK) as connection:
        if requests:
            rows = await connection.fetch(_ADMIT, *columns(map(_row, requests)))
            seqs = {ids.from_hex(row["id"].hex): row["seq"] for row in rows if row["seq"]}
            refusals = {seqs[r.id]: r.refusal for r in requests if r.refusal and r.id in seqs}
            await endings.fail_on_arrival(connection, refusals)
            await endings.cancel(connection, [row["seq"] for row in rows if row["model"]])
        if positions:
            moves = ((*at, to.generation, to.offset) for at, to in positions.items())
            await connection.execute(_MOVE, *columns(moves))


async def forestall(
    database: Database,
    tenant: str,
    request_id: str,
    kind: Literal["cancelled", "erased"],
    seconds: float = EARLY_SECONDS,
) -> bool:
    """Leave word of what to do with a request on arrival. False if it has arrived already."""
    arguments = (ids.to_uuid(request_id), tenant, kind, max(seconds, EARLY_SECONDS))
    async with database.transaction(_ADMISSION_LOCK) as connection:
        return not await connection.fetch(_FORESTALL, *arguments)


async def read_positions(database: Database) -> dict[Partition, Position]:
    rows = await database.fetch("SELECT * FROM ledger.positions")
    return {(r["topic"], r["partition"]): Position(r["generation"], r["next_offset"]) for r in rows}


def _row(r: Request) -> tuple[Any, ...]:
    head = (ids.to_uuid(r.id), r.created_at, r.priority, r.tenant, r.fingerprint, r.custom_id)
    retry_of = r.retry_of and ids.to_uuid(r.retry_of)
    return (*head, r.webhook, r.metadata, r.model, r.url, r.body, r.expires_in, retry_of)
