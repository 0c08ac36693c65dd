"""Bring a database up to the ledger's current schema."""

import asyncio
from contextlib import suppress
from importlib import resources

import asyncpg
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import Connection, NullPool, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from queue_service.ledger.db.connections import OUTAGES
from queue_service.ledger.db.database import MIGRATION_LOCK, LedgerUnavailableError, open_session
from queue_service.ledger.db.tables import SCHEMA
from queue_service.settings import PostgresSettings

_DEADLOCK = "40P01"
_TRIES = 20
_WATCH_SECONDS = 0.02
"""Well below Postgres's `deadlock_timeout`, after which it may cancel the migration."""

_CANCEL_DEADLOCKED = """
    WITH RECURSIVE waits (blocker, pid) AS (
        SELECT pid, pid FROM unnest(pg_blocking_pids($1)) pid
        UNION SELECT blocker, unnest(pg_blocking_pids(pid)) FROM waits WHERE pid <> $1
    )
    SELECT pg_cancel_backend(blocker) FROM waits JOIN pg_stat_activity a ON a.pid = blocker
    WHERE waits.pid = $1 AND pg_has_role(a.usesysid, 'USAGE')
"""


async def migrate(settings: PostgresSettings) -> None:
    """Apply the missing migrations in one transaction. Safe to repeat or to run concurrently."""
    for tries_left in reversed(range(_TRIES)):
        try:
            return await _upgrade(settings)
        except DBAPIError as error:
            # The statements of another role can't be cancelled.
            if not (tries_left and getattr(error.orig, "sqlstate", None) == _DEADLOCK):
                message = f"Postgres refused the migration: {error.orig}"
                raise LedgerUnavailableError(message) from error
        except CommandError as error:
            raise LedgerUnavailableError(
                f"The ledger is from a newer release; upgrade this one: {error}"
            ) from error
    return None


async def _upgrade(settings: PostgresSettings) -> None:
    async with connect(settings).begin() as connection:
        await connection.execute(text(f"SELECT pg_advisory_xact_lock({MIGRATION_LOCK})"))
        if await connection.scalar(text(f"SELECT to_regnamespace('{SCHEMA}')")) is None:
            await connection.execute(text(f"CREATE SCHEMA {SCHEMA}"))
        pid = await connection.scalar(text("SELECT pg_backend_pid()"))
        watch = asyncio.create_task(_win_deadlocks(settings, pid))
        try:
            await connection.run_sync(lambda sync: command.upgrade(alembic_config(sync), "head"))
        finally:
            watch.cancel()
            await asyncio.wait([watch])


async def _win_deadlocks(settings: PostgresSettings, migration_pid: int) -> None:
    """Cancel the statements that wait for the migration while it waits for them.

    A running service locks the same tables in any order. It retries a cancelled statement, whereas
    under load the migration would lose a deadlock on nearly every try.
    """
    with suppress(LedgerUnavailableError, *OUTAGES):
        connection = await open_session(settings)
        try:
            while True:
                with suppress(asyncpg.InsufficientPrivilegeError):
                    await connection.execute(_CANCEL_DEADLOCKED, migration_pid)
                await asyncio.sleep(_WATCH_SECONDS)
        finally:
            connection.terminate()


def connect(settings: PostgresSettings) -> AsyncEngine:
    # asyncpg reads the URL, as it does everywhere else: SQLAlchemy would refuse `sslmode`.
    return create_async_engine(
        "postgresql+asyncpg://",
        async_creator=lambda: open_session(settings),
        poolclass=NullPool,
    )


def alembic_config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    folder = str(resources.files("queue_service.migrations"))
    config.set_main_option("script_location", folder.replace("%", "%%"))
    return config
