"""What the ledger knows of the fleet: the backlog, the replicas, and who leads."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from queue_service.ledger.counters import COUNTED
from queue_service.ledger.database import Database, deadline

_LEADER_LOCK = 0x7173_0002
_LEADER_SILENCE = "30s"

_BACKLOG = f"""
    SELECT model, unfinished - coalesce(running, 0) AS queued, coalesce(running, 0) AS running
    FROM (SELECT model, sum(unfinished)::bigint AS unfinished FROM {COUNTED} GROUP BY model) c
    LEFT JOIN (SELECT model, count(*) AS running FROM ledger.queue
               WHERE replica IS NOT NULL GROUP BY model) q USING (model)
    WHERE unfinished > 0
"""

_REPLICAS = """
    SELECT name, model, state, host, pid, revision, error,
           (SELECT count(*) FROM ledger.queue WHERE replica = r.id) AS in_flight
    FROM ledger.replicas r WHERE lease_until >= now() ORDER BY name
"""


async def backlog(database: Database) -> dict[str, tuple[int, int]]:
    """How many requests are queued and running, for each model that has any."""
    return {r["model"]: (r["queued"], r["running"]) for r in await database.fetch(_BACKLOG)}


async def replicas(database: Database) -> list[dict[str, Any]]:
    return [dict(row) for row in await database.fetch(_REPLICAS)]


@asynccontextmanager
async def leadership(
    database: Database, on_waiting: Callable[[], None]
) -> AsyncIterator[Callable[[], Awaitable[None]]]:
    """Wait to be the one leader. What this yields raises once that is no longer so.

    It must be called every few seconds: Postgres ends the session of a leader that falls silent.
    """
    async with database.session() as connection:

        async def ask(statement: str) -> Any:
            async with deadline():
                return await connection.fetchval(statement)

        await ask(f"SET idle_session_timeout = '{_LEADER_SILENCE}'")
        take = f"SELECT pg_try_advisory_lock({_LEADER_LOCK})"
        if not await ask(take):
            on_waiting()
            while not await ask(take):  # noqa: ASYNC110
                await asyncio.sleep(1)
        yield lambda: ask("SELECT 1")
