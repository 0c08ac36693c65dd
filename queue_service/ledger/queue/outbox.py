"""The outbox: pending deliveries of each result to a Kafka topic and to its webhook."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import orjson

from queue_service.ledger.db.database import Database, columns, fits, request_lock
from queue_service.ledger.db.notifier import ENDED
from queue_service.ledger.queue import status_rows
from queue_service.protocol import ids
from queue_service.protocol.status import timestamp

Kind = Literal["webhook", "topic", "alert"]

_HOST = "left(lower(substring(webhook FROM '//(?:[^/?#]*@)?([^/?#]*)')), 300)"
DESTINATION = f"tenant || ' ' || {_HOST}"
"""SQL for a request's tenant, and the host and port of its webhook."""


class Alert(NamedTuple):
    """A webhook about a tenant as a whole. `status` is as in `OutboxEntry`."""

    tenant: str
    url: str
    status: dict[str, Any]


@dataclass(slots=True, kw_only=True)
class OutboxEntry:
    """A pending delivery, with the status to send."""

    id: int
    destination: str
    """For a webhook, its tenant, host and port. Otherwise a source's results topic, or ''."""
    url: str | None
    tries: int
    age: float
    status: dict[str, Any]
    """A request's status, or the `id`, `tenant`, `status` and `finished_at` of another subject."""
    subject: Literal["request", "response", "batch", "budget"] = "request"
    return_address: bytes | None = None
    trace: str | None = None


_DUE = "ledger.outbox WHERE kind = $1 AND retry_at IS NULL"

# The index of due rows is read one destination at a time, so one with a long backlog costs no more
# than any other, and one with nothing due costs nothing. Destinations then take turns.
# BETWEEN asks for an order that only this index has, and IS TRUE keeps the update off it.
_TAKE = f"""
    WITH RECURSIVE destinations (destination) AS (
        (SELECT destination FROM {_DUE} ORDER BY destination LIMIT 1)
        UNION ALL
        SELECT (SELECT destination FROM {_DUE} AND destination > d.destination
                ORDER BY destination LIMIT 1)
        FROM destinations d WHERE d.destination IS NOT NULL
    ), due AS (
        SELECT o.id, o.seq, o.turn + coalesce(busy.count, 0) AS turn FROM destinations d
        LEFT JOIN unnest($2::text[], $3::int[]) AS busy (destination, count) USING (destination),
        LATERAL (
            SELECT id, seq, row_number() OVER () AS turn FROM (
                SELECT id, seq FROM {_DUE} AND destination BETWEEN d.destination AND d.destination
                ORDER BY destination, id LIMIT greatest($4 - coalesce(busy.count, 0), 0)
            ) first
        ) o
        WHERE split_part(d.destination, ' ', 1) <> ALL ($7::text[])
        ORDER BY turn, o.id LIMIT $5
    ), sized AS (
        SELECT id, {fits("x.response", "turn, id")} AS fits FROM due LEFT JOIN LATERAL (
            SELECT response FROM ledger.results WHERE seq = due.seq LIMIT 1
        ) x ON true
    ), taken AS (
        UPDATE ledger.outbox SET retry_at = now() + $6 * interval '1 second', tries = tries + 1
        WHERE id = ANY (ARRAY(SELECT id FROM sized WHERE fits)) AND (retry_at IS NULL) IS TRUE
        RETURNING *
    )
    SELECT t.id AS delivery, t.destination, t.tries, t.url AS alert_url, t.event,
           request.*, batch.*,
           extract(epoch FROM now() - t.created_at)::float8 AS age
    FROM taken t LEFT JOIN LATERAL (
        SELECT r.webhook, r.is_background, r.return_address, r.trace, {status_rows.COLUMNS}
        FROM {status_rows.TABLES} WHERE r.seq = t.seq LIMIT 1
    ) request ON true LEFT JOIN LATERAL (
        SELECT (id, tenant, status, ended_at, webhook, trace) AS batch
        FROM ledger.batches WHERE id = t.batch_id LIMIT 1
    ) batch ON true
    ORDER BY t.id
"""

_DUE_KINDS = """
    SELECT k.kind FROM unnest(ARRAY['topic', 'webhook', 'alert']) AS k (kind), LATERAL (
        SELECT FROM ledger.outbox WHERE kind = k.kind AND retry_at IS NULL
        ORDER BY destination LIMIT 1
    ) due
"""

_ADD_ALERTS = f"""
    INSERT INTO ledger.outbox (kind, destination, url, event)
    SELECT 'alert', {DESTINATION}, webhook, event
    FROM unnest($1::text[], $2::text[], $3::bytea[]) AS g (tenant, webhook, event)
"""

_POSTPONE = """
    UPDATE ledger.outbox o SET retry_at = now() + g.seconds * interval '1 second'
    FROM unnest($1::bigint[], $2::float8[]) AS g (id, seconds) WHERE o.id = g.id
"""

_RELEASE_POSTPONED = f"""
    WITH due AS (
        UPDATE ledger.outbox SET retry_at = NULL
        WHERE id = ANY (ARRAY(
            SELECT id FROM ledger.outbox WHERE retry_at <= now()
            ORDER BY retry_at LIMIT 5000 FOR UPDATE SKIP LOCKED
        ))
        RETURNING id
    )
    SELECT pg_notify('{ENDED}', '') FROM due HAVING count(*) > 0
"""

# The existing row may be in the middle of a try, whose outcome must not apply to the new one.
_REDELIVER = f"""
    WITH replaced AS (DELETE FROM ledger.outbox WHERE seq = $1 AND kind = 'webhook'),
    enqueued AS (
        INSERT INTO ledger.outbox (seq, kind, destination)
        SELECT seq, 'webhook', {DESTINATION} FROM ledger.requests
        WHERE seq = $1 AND webhook IS NOT NULL
          AND EXISTS (SELECT FROM ledger.results WHERE seq = $1)
        RETURNING id
    )
    SELECT pg_notify('{ENDED}', '') FROM enqueued
"""


async def add_alerts(connection: Any, alerts: Collection[Alert]) -> None:
    if alerts:
        rows = ((alert.tenant, alert.url, orjson.dumps(alert.status)) for alert in alerts)
        await connection.execute(_ADD_ALERTS, *columns(rows))


async def due_kinds(database: Database) -> list[Kind]:
    """Return the kinds that have entries to take."""
    return [row["kind"] for row in await database.fetch(_DUE_KINDS, keep_plan=True)]


async def take(
    database: Database,
    kind: Kind,
    *,
    busy: Mapping[str, int],
    per_destination: int,
    limit: int,
    seconds: float,
    full_tenants: Collection[str] = (),
) -> list[OutboxEntry]:
    """Lease entries that are due. They are due again in `seconds` unless removed or postponed."""
    arguments = (kind, list(busy), list(busy.values()), per_destination, limit, seconds)
    rows = await database.fetch(_TAKE, *arguments, list(full_tenants), keep_plan=True)
    return [_to_entry(row) for row in rows]


def _to_entry(row: Any) -> OutboxEntry:
    delivery = {"id": row["delivery"]} | {n: row[n] for n in ("destination", "tries", "age")}
    if event := row["event"]:
        url, status = row["alert_url"], orjson.loads(event)
        return OutboxEntry(**delivery, url=url, status=status, subject="budget")
    if row["batch"]:
        batch_id, tenant, state, ended_at, url, trace = row["batch"]
        status = {"id": batch_id, "tenant": tenant, "status": state}
        status["finished_at"] = timestamp(ended_at)
        return OutboxEntry(**delivery, url=url, status=status, subject="batch", trace=trace)
    return OutboxEntry(
        **delivery,
        url=row["webhook"],
        status=status_rows.to_status(row),
        subject="response" if row["is_background"] else "request",
        return_address=row["return_address"],
        trace=row["trace"],
    )


async def redeliver(database: Database, tenant: str, request_id: str) -> bool:
    """Queue a request's webhook again. Return False unless it has ended and has a webhook."""
    statement = "SELECT seq FROM ledger.requests WHERE id = $1 AND tenant = $2"
    if not (rows := await database.fetch(statement, ids.to_uuid(request_id), tenant)):
        return False
    seq = rows[0]["seq"]
    async with database.transaction(request_lock(seq)) as connection:
        # Retention skips a locked request. If it came first, the next statement finds nothing.
        await connection.execute("SELECT FROM ledger.requests WHERE seq = $1 FOR KEY SHARE", seq)
        return bool(await connection.fetch(_REDELIVER, seq))


async def still_pending(database: Database, group: list[OutboxEntry]) -> list[OutboxEntry]:
    statement = "SELECT id FROM ledger.outbox WHERE id = ANY ($1)"
    pending = {row["id"] for row in await database.fetch(statement, [entry.id for entry in group])}
    return [entry for entry in group if entry.id in pending]


async def remove(database: Database, delivery_ids: Collection[int]) -> None:
    if delivery_ids:
        statement = "DELETE FROM ledger.outbox WHERE id = ANY ($1)"
        await database.fetch(statement, list(delivery_ids), keep_plan=True)


async def postpone(database: Database, delays: Mapping[int, float]) -> None:
    if delays:
        await database.fetch(_POSTPONE, *columns(delays.items()))


async def release_postponed(database: Database) -> None:
    await database.fetch(_RELEASE_POSTPONED)
