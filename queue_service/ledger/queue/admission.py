"""Admit requests to the ledger, in one statement with intake's Kafka offsets.

A small group takes one trip to Postgres: the statement takes the admission lock itself. It changes
nothing if it can't have the lock at once, or if a request must also be ended on arrival. Then, and
for bulk work, the same statement runs in a transaction that waits for the lock.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, Literal

from queue_service.ledger.db.database import (
    ADMISSION_LOCK,
    Database,
    LedgerUnavailableError,
    columns,
    lock_within_statement,
)
from queue_service.ledger.db.notifier import notify_ready
from queue_service.ledger.queue import completion, counters, flows, line_filters
from queue_service.ledger.queue.labels import labels_of
from queue_service.ledger.queue.placing import Placed, place_all
from queue_service.protocol import ids, traceparent
from queue_service.protocol.offsets import Partition, Position
from queue_service.protocol.request import Request
from queue_service.telemetry import tracing
from queue_service.telemetry.tracing import Span

TOMBSTONE_SECONDS = 30 * 86_400
"""How long, at least, a tombstone waits for a request that is still on Kafka."""

LOCKED_BYTES = 2 << 20
"""The lock is given up once this much is stored, so that bulk work delays no other admission."""
_ONE_TRIP_BYTES = 256 << 10
"""Above this size, the risk of sending a group twice outweighs the trips that it would save."""

_ROW_COLUMNS, _LABEL_COLUMNS, _MOVE_COLUMNS = 25, 2, 6
_AS_GIVEN = """
    priority, tenant, fingerprint, custom_id, webhook, metadata, model, url, body, expires_in,
    retry_of, in_array, source, batch_id, results_topic, return_address, is_background, trace,
    footprint, account
"""
_FLOW = "model, tenant, priority, source, batch_id, lane, by_prefix, adapter"
_FLOW_OF_GROUP = ", ".join(f"g.{name}" for name in _FLOW.split(", "))

# Under the admission lock, the snapshot has every id that was admitted. Erasure swaps a request for
# a tombstone without that lock, but one snapshot shows one or the other. The joins are
# FULL, with filters that keep them so, because that rules out a nested loop in a kept plan.
_ADMIT = f"""
    WITH moves AS (
        SELECT * FROM unnest(
            $28::text[], $29::int[], $30::text[], $31::bigint[], $32::int[], $33::bigint[]
        ) AS g (topic, partition, generation, next_offset, leader_epoch, stored)
    ), gate (is_open) AS MATERIALIZED (
        SELECT CASE
            WHEN EXISTS (
                SELECT FROM moves m WHERE stored > coalesce((
                    SELECT next_offset FROM ledger.positions p
                    WHERE (p.topic, p.partition, p.generation)
                        = (m.topic, m.partition, m.generation)
                ), -1)
            ) THEN false
            WHEN $34 THEN true  -- The transaction has the lock.
            WHEN EXISTS (
                SELECT FROM ledger.tombstones WHERE id = ANY ($1::uuid[]) AND kind = 'cancelled'
            ) THEN false
            ELSE {lock_within_statement(ADMISSION_LOCK)}
        END
    ), moved AS (
        INSERT INTO ledger.positions AS p
            (topic, partition, generation, next_offset, leader_epoch, epoch_offset)
        SELECT topic, partition, generation, next_offset, leader_epoch, next_offset FROM moves m
        WHERE (SELECT is_open FROM gate)
          AND (next_offset IS DISTINCT FROM stored OR leader_epoch > (
            SELECT leader_epoch FROM ledger.positions
            WHERE (topic, partition) = (m.topic, m.partition)
        ))
        ON CONFLICT (topic, partition) DO UPDATE
        SET generation = excluded.generation, next_offset = excluded.next_offset,
            leader_epoch = excluded.leader_epoch, epoch_offset = excluded.epoch_offset
        WHERE p IS DISTINCT FROM excluded
    ), given AS (
        SELECT * FROM unnest(
            $1::uuid[], $2::timestamptz[], $3::smallint[], $4::text[], $5::bytea[], $6::text[],
            $7::text[], $8::bytea[], $9::text[], $10::text[], $11::bytea[], $12::float8[],
            $13::uuid[], $14::bool[], $15::text[], $16::text[], $17::text[], $18::bytea[],
            $19::bool[], $20::text[], $21::int[], $22::text[]
        ) WITH ORDINALITY AS g (id, created_at, {_AS_GIVEN}, place)
    ), fresh AS (
        INSERT INTO ledger.requests (id, created_at, {_AS_GIVEN})
        SELECT id, least(created_at, now()), {_AS_GIVEN} FROM given
        WHERE (SELECT is_open FROM gate)
          AND id NOT IN (SELECT id FROM ledger.requests WHERE id = ANY ($1))
          AND (id, tenant) NOT IN (
              SELECT id, tenant FROM ledger.tombstones WHERE id = ANY ($1) AND kind = 'erased'
          )
        ORDER BY place
        RETURNING seq, id, model, tenant, priority, coalesce(source, '') AS source,
                  coalesce(batch_id, '') AS batch_id,
                  created_at + expires_in * interval '1 second' AS expires_at
    ), labelled AS (
        INSERT INTO ledger.labels (label, seq)
        SELECT label, seq
        FROM unnest($26::uuid[], $27::uuid[]) AS l (id, label) FULL JOIN fresh USING (id)
        WHERE cardinality($26) > 0 AND num_nulls(label, seq) = 0
    ), grouped AS (
        SELECT {_FLOW}, array_agg(seq ORDER BY seq) AS seqs,
               array_agg(expires_at ORDER BY seq) AS expiries, array_agg(path ORDER BY seq) AS paths
        FROM (
            SELECT seq, expires_at, tenant, priority, source, batch_id, lane, path,
                   path IS NOT NULL AS by_prefix, coalesce(base, model) AS model,
                   CASE WHEN base IS NULL THEN '' ELSE model END AS adapter
            FROM fresh
            FULL JOIN unnest($1, $23::smallint[], $24::bytea[], $25::text[])
                 AS l (id, lane, path, base) USING (id)
            WHERE coalesce(model, '') <> ''
        ) routed GROUP BY {_FLOW}
    ), placed AS MATERIALIZED (
        SELECT *, coalesce(
            (SELECT id FROM ledger.flows WHERE ({_FLOW}) = ({_FLOW_OF_GROUP})),
            nextval('ledger.flow_ids')
        ) AS flow FROM grouped g
    ), opened AS (
        INSERT INTO ledger.flows (id, {_FLOW}) SELECT flow, {_FLOW} FROM placed
        ON CONFLICT DO NOTHING
    ), tails AS MATERIALIZED (
        SELECT *, {flows.tail("p.flow")} AS tail FROM placed p
    ), queued AS (
        INSERT INTO ledger.queue (seq, flow, rank, model, expires_at, path)
        SELECT seq, flow, tail + nth - 1, model, expires_at, path FROM tails,
             unnest(seqs, expiries, paths) WITH ORDINALITY AS its (seq, expires_at, path, nth)
        RETURNING flow
    ), unwanted AS (
        DELETE FROM ledger.tombstones
        WHERE id = ANY ($1) AND kind = 'cancelled'
          AND (id, tenant) IN (SELECT id, tenant FROM fresh) IS TRUE
        RETURNING id
    ), counted AS ({counters.count_admitted("queued")})
    SELECT is_open, ARRAY(SELECT (seq, id) FROM fresh WHERE model IS NULL) AS refused,
           ARRAY(
               SELECT seq FROM fresh WHERE model IS NOT NULL AND id IN (SELECT id FROM unwanted)
           ) AS unwanted,
           (SELECT count(*) FROM placed, {notify_ready("model", "flow")})
    FROM gate
"""

_WRITE_TOMBSTONE = """
    WITH admitted AS (SELECT FROM ledger.requests WHERE id = $1 AND tenant = $2),
    laid AS (
        INSERT INTO ledger.tombstones AS t (id, tenant, kind, kept_until)
        SELECT $1, $2, $3, now() + $4 * interval '1 second' WHERE NOT EXISTS (SELECT FROM admitted)
        ON CONFLICT (id, tenant) DO UPDATE
        SET kind = excluded.kind, kept_until = excluded.kept_until WHERE t.kind = 'cancelled'
    )
    SELECT FROM admitted
"""

_OFFSETS_LOST = "The ledger has lost offsets that intake stored, as after a restore or a failover"


async def admit(
    database: Database,
    requests: Sequence[Request],
    positions: Mapping[Partition, Position],
    stored: Mapping[Partition, Position] | None = None,
) -> None:
    """Store new requests and intake's positions.

    Of two with one id, the earlier in `requests` wins.

    `stored` holds the positions that the caller last wrote. If the ledger is behind them, as after
    a restore, this raises. Each must have the generation and the epoch of its new position.
    """
    firsts: dict[str, Request] = {}
    for request in requests:
        firsts.setdefault(request.id, request)
    # Records are read partition by partition, but the queue should be in order of arrival.
    ordered = sorted(firsts.values(), key=attrgetter("created_at"))
    *earlier, last = _groups(ordered)
    for group in earlier:
        await _admit_group(database, group, [])
    before = {at: position.offset for at, position in (stored or {}).items()}
    moves = [(*at, p.generation, p.offset, p.epoch, before.get(at)) for at, p in positions.items()]
    await _admit_group(database, last, moves)


def _groups(requests: list[Request]) -> list[list[Request]]:
    """Split requests into groups by size. Compressed records can expand to any size."""
    groups: list[list[Request]] = [[]]
    size = 0
    for request in requests:
        if size >= LOCKED_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(request)
        size += len(request.body or b"")
    return groups


async def _admit_group(
    database: Database, requests: list[Request], moves: list[tuple[Any, ...]]
) -> None:
    spans = [_begin_span(request) for request in requests] if tracing.is_on() else []
    if spans:
        requests = list(map(_in_trace, requests, spans))
    arguments = _arguments(requests, moves)
    if not (_suits_one_trip(requests) and await _store_in_one_trip(database, arguments)):
        await _store_in_transaction(database, requests, arguments)
    for request, span in zip(requests, spans, strict=False):
        span.end(error=request.refusal.code if request.refusal else None)


def _begin_span(r: Request) -> Span:
    about = tracing.base_attributes(r.id, r.tenant, r.model) | tracing.kafka_attributes(r.source)
    attributes = about | {"queue_service.batch.id": r.batch_id}
    return Span.begin("admit", r.trace, attributes, kind="INTERNAL" if r.batch_id else "CONSUMER")


def _in_trace(request: Request, span: Span) -> Request:
    """Give a request without a trace the one that its admission starts, if that is sampled."""
    own = span.traceparent
    is_first = request.trace is None and own is not None and traceparent.is_sampled(own)
    return replace(request, trace=own) if is_first else request


def _suits_one_trip(requests: list[Request]) -> bool:
    size = sum(len(request.body or b"") for request in requests)
    return size <= _ONE_TRIP_BYTES and not any(r.refusal or r.batch_id for r in requests)


async def _store_in_one_trip(database: Database, arguments: list[tuple[Any, ...]]) -> bool:
    [outcome] = await database.fetch(_ADMIT, *arguments, False, keep_plan=True)
    return bool(outcome["is_open"])


async def _store_in_transaction(
    database: Database, requests: list[Request], arguments: list[tuple[Any, ...]]
) -> None:
    async with database.transaction(ADMISSION_LOCK, keep_plan=True) as connection:
        await line_filters.apply(connection, requests, TOMBSTONE_SECONDS)
        [outcome] = await connection.fetch(_ADMIT, *arguments, True)
        if not outcome["is_open"]:
            raise LedgerUnavailableError(_OFFSETS_LOST)
        seqs = {ids.from_hex(found.hex): seq for seq, found in outcome["refused"]}
        refusals = {seqs[r.id]: r.refusal for r in requests if r.refusal and r.id in seqs}
        await completion.fail_on_arrival(connection, refusals)
        await completion.cancel(connection, outcome["unwanted"])


async def write_tombstone(
    database: Database,
    tenant: str,
    request_id: str,
    kind: Literal["cancelled", "erased"],
    seconds: float = TOMBSTONE_SECONDS,
) -> bool:
    """Have a request cancelled or erased on arrival. Return False if it is already admitted."""
    arguments = (ids.to_uuid(request_id), tenant, kind, max(seconds, TOMBSTONE_SECONDS))
    async with database.transaction(ADMISSION_LOCK) as connection:
        return not await connection.fetch(_WRITE_TOMBSTONE, *arguments)


async def read_positions(database: Database) -> dict[Partition, Position]:
    rows = await database.fetch("SELECT * FROM ledger.positions")
    return {(r["topic"], r["partition"]): position_of(r) for r in rows}


def position_of(row: Mapping[str, Any]) -> Position:
    epoch = row["leader_epoch"] if row["epoch_offset"] == row["next_offset"] else None
    return Position(row["generation"], row["next_offset"], epoch)


def _arguments(requests: list[Request], moves: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    labelled = (
        (r, label) for r in requests if r.metadata for label in labels_of(r.tenant, r.metadata)
    )
    return [
        *(columns(map(_row, place_all(requests))) or [()] * _ROW_COLUMNS),
        *(columns((ids.to_hex(r.id), label) for r, label in labelled) or [()] * _LABEL_COLUMNS),
        *(columns(moves) or [()] * _MOVE_COLUMNS),
    ]


def _row(placed: Placed) -> tuple[Any, ...]:
    r = placed.request
    head = (ids.to_hex(r.id), r.created_at, r.priority, r.tenant, r.fingerprint, r.custom_id)
    retry_of = r.retry_of and ids.to_uuid(r.retry_of)
    origin = (r.source, r.batch_id, r.results_topic, r.return_address, r.is_background, r.trace)
    asked = (r.webhook, r.metadata, r.model, r.url, r.body, r.expires_in, retry_of)
    place = (placed.lane, placed.path, r.base_model)
    return (*head, *asked, placed.in_array, *origin, placed.footprint, r.account, *place)
