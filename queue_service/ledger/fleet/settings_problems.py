"""Why a process can't follow its settings file, stored for `status` to show."""

import asyncio
import socket
from collections.abc import Callable
from uuid import uuid4

import structlog

from queue_service.base.event_loop import every
from queue_service.ledger.db.database import Database, LedgerUnavailableError, to_storable
from queue_service.settings.live import POLL_SECONDS, LiveSettings

_FRESH = "seen_at > now() - interval '10 seconds'"

_REPORT = f"""
    WITH gone AS (DELETE FROM ledger.settings_problems WHERE NOT {_FRESH} AND process <> $1)
    INSERT INTO ledger.settings_problems (process, name, problem, seen_at)
    VALUES ($1, $2, $3, now())
    ON CONFLICT (process) DO UPDATE SET problem = excluded.problem, seen_at = now()
"""

_READ = f"""
    SELECT problem, array_agg(DISTINCT name) AS names FROM ledger.settings_problems WHERE {_FRESH}
    GROUP BY problem ORDER BY problem
"""

log = structlog.get_logger()


async def follow_settings(
    live: LiveSettings, database: Database, role: str, on_change: Callable[[], None] | None = None
) -> None:
    """Keep `live` up to date, and its problem in the ledger. By default a change is logged."""
    process, name, is_stored = uuid4(), f"{role} on {socket.gethostname()}", False

    def note_change() -> None:
        if live.problem:
            log.error("the settings file is not fully applied", cause=live.problem)
        else:
            log.info("applied the settings file")

    async def report() -> None:
        nonlocal is_stored
        if live.problem:
            is_stored = True
            await database.fetch(_REPORT, process, name, to_storable(live.problem))
        elif is_stored:
            await database.fetch("DELETE FROM ledger.settings_problems WHERE process = $1", process)
            is_stored = False

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(live.follow(on_change or note_change))
        await every(POLL_SECONDS, report, ignore=(LedgerUnavailableError,))


async def read(database: Database) -> list[str]:
    return [f"{', '.join(names)}: {problem}" for problem, names in await database.fetch(_READ)]
