"""Read the backlog and the replicas, and elect the fleet's leader."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from queue_service.ledger.db.database import LEADER_LOCK, Database, deadline
from queue_service.ledger.queue import flows
from queue_service.ledger.queue.counters import COUNTED

MAX_COUNTED = 100_000
"""Counts that must scan rows stop at this number."""

_LEADER_SILENCE = "30s"

HAS_LEADER = f"""EXISTS (
    SELECT FROM pg_locks
    WHERE locktype = 'advisory' AND granted AND (classid, objid) = (0, {LEADER_LOCK})
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
)"""
"""SQL for whether a `workers` process is the leader."""

RUNNING_BY_FLOW = """
    SELECT flow AS id, count(*) FROM ledger.queue WHERE replica IS NOT NULL GROUP BY flow
"""
"""SQL for each flow's `id` and the `count` of its requests that replicas hold."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Backlog:
    """One tenant's unfinished requests of one model."""

    model: str
    tenant: str
    queued: int
    running: int
    paused: int
    retrying: int
    oldest_wait: float | None
    """The longest wait among requests that can be claimed, now or after a retry delay."""


_BACKLOG = f"""
    SELECT model, unfinished - coalesce(running, 0) AS queued, coalesce(running, 0) AS running
    FROM (SELECT model, sum(unfinished)::bigint AS unfinished FROM {COUNTED} GROUP BY model) c
    LEFT JOIN (SELECT model, count(*) AS running FROM ledger.queue
               WHERE replica IS NOT NULL GROUP BY model) q USING (model)
    WHERE unfinished > 0
"""

_BACKLOG_BY_TENANT = f"""
    WITH held AS MATERIALIZED ({RUNNING_BY_FLOW}), postponed AS MATERIALIZED (
        SELECT flow AS id, count(*), min(seq) AS seq FROM (
            SELECT flow, seq FROM ledger.queue WHERE retry_at IS NOT NULL
            ORDER BY retry_at LIMIT {MAX_COUNTED}
        ) soonest GROUP BY flow
    ), busy AS MATERIALIZED (
        SELECT f.model, f.tenant, {flows.PAUSED} AS is_paused,
               unfinished - coalesce(held.count, 0) AS queued, held.count AS running,
               postponed.count AS retrying,
               CASE WHEN NOT {flows.BLOCKED} THEN least(
                   (SELECT seq FROM ({flows.returned("f.id")} LIMIT 1) r),
                   (SELECT seq FROM ({flows.fresh("f.id", "f.head")} LIMIT 1) r),
                   postponed.seq
               ) END AS oldest
        FROM ledger.flows f LEFT JOIN held USING (id) LEFT JOIN postponed USING (id),
             LATERAL (SELECT sum(unfinished) AS unfinished FROM ledger.counters WHERE flow = f.id) c
        WHERE unfinished > 0
    )
    SELECT model, tenant, sum(queued)::bigint AS queued,
           coalesce(sum(running), 0)::bigint AS running,
           coalesce(sum(queued) FILTER (WHERE is_paused), 0)::bigint AS paused,
           coalesce(sum(retrying) FILTER (WHERE NOT is_paused), 0)::bigint AS retrying,
           extract(epoch FROM clock_timestamp() - min(
               (SELECT created_at FROM ledger.requests WHERE seq = oldest)
           ))::float8 AS oldest_wait
    FROM busy GROUP BY model, tenant ORDER BY queued DESC, running DESC, tenant
"""

_ADMITTED = f"""
    SELECT model, sum(admitted)::bigint FROM (
        SELECT model, admitted FROM {COUNTED}
        UNION ALL SELECT model, admitted FROM ledger.closed_flows
    ) ever GROUP BY model
"""

_REPLICAS = """
    SELECT name, model, state, host, pid, revision, error,
           (SELECT count(*) FROM ledger.queue WHERE replica = r.id) AS in_flight
    FROM ledger.replicas r WHERE lease_until >= now() ORDER BY name
"""


async def backlog(database: Database) -> dict[str, tuple[int, int]]:
    """Return the queued and running counts of each model that has unfinished requests."""
    return {r["model"]: (r["queued"], r["running"]) for r in await database.fetch(_BACKLOG)}


async def backlog_by_tenant(database: Database) -> list[Backlog]:
    """Return the backlog of each model and tenant, largest first."""
    return [Backlog(**row) for row in await database.fetch(_BACKLOG_BY_TENANT)]


async def backlog_by_adapter(database: Database) -> list[tuple[str, str, int]]:
    """Return the model, name and unfinished requests of each adapter that has any."""
    statement = f"""
        SELECT model, adapter, sum(unfinished)::bigint FROM {COUNTED} WHERE adapter <> ''
        GROUP BY model, adapter HAVING sum(unfinished) > 0 ORDER BY model, adapter
    """
    return [(model, adapter, count) for model, adapter, count in await database.fetch(statement)]


async def admitted(database: Database) -> dict[str, int]:
    """Return how many requests each model's queue has ever admitted."""
    return dict(await database.fetch(_ADMITTED))


async def replicas(database: Database) -> list[dict[str, Any]]:
    return [dict(row) for row in await database.fetch(_REPLICAS)]


@asynccontextmanager
async def leadership(
    database: Database, on_waiting: Callable[[], None]
) -> AsyncIterator[Callable[[], Awaitable[None]]]:
    """Wait to become the leader, and yield a check that raises once leadership is lost.

    Call the check every few seconds: Postgres ends the session of an idle leader.
    """
    async with database.session() as connection:

        async def ask(statement: str) -> Any:
            async with deadline():
                return await connection.fetchval(statement)

        await ask(f"SET idle_session_timeout = '{_LEADER_SILENCE}'")
        take = f"SELECT pg_try_advisory_lock({LEADER_LOCK})"
        if not await ask(take):
            on_waiting()
            while not await ask(take):  # noqa: ASYNC110
                await asyncio.sleep(1)
        yield lambda: database.probe(connection)
