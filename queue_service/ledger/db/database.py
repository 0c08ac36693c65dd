"""The connection pool. Every call has a deadline, and outages raise `LedgerUnavailableError`."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, closing, suppress
from typing import Any, Protocol

import asyncpg

from queue_service.ledger.db import clock
from queue_service.ledger.db.connecting import Connector
from queue_service.ledger.db.connections import DEADLINE_SECONDS, OUTAGES, SESSION, terminate
from queue_service.ledger.db.primary import NotPrimaryError
from queue_service.settings import PostgresSettings

SCHEMA_VERSION = "0016"
MAX_MESSAGE_CHARACTERS = 2000
GROUP_BYTES = 16 << 20
"""A group of bodies or responses ends with the first one that takes it past this size."""

ADMISSION_LOCK = 0x7173_0001
"""Serializes admissions.

`seq` and ranks then grow in commit order, which paging and claiming rely on, and two intakes that
hold the same ids can't deadlock.
"""
# Releases run side by side during an upgrade, so a lock's number never changes.
LEADER_LOCK = 0x7173_0002
MIGRATION_LOCK = 0x7173_0003
RETENTION_LOCK = 0x7173_0F01
PAUSE_LOCK = 0x7173_0F02
BATCH_END_LOCK = 0x7173_0F03
BUDGET_LOCK = 0x7173_0F04
KEY_LOCK = 0x7173_4B59
WEBHOOK_SECRET_LOCK = 0x7173_5753

_SLOW_SECONDS = 2
_TIMEOUTS = ("statement_timeout", "idle_in_transaction_session_timeout")
_PROGRAMMING_ERRORS = (
    asyncpg.AmbiguousColumnError,
    asyncpg.DataError,
    asyncpg.IntegrityConstraintViolationError,
    asyncpg.PostgresSyntaxError,
)
_MIGRATE = "The ledger's tables are missing or out of date; run `queue-service migrate`"
_REASONS = {
    "25006": "Postgres is read-only; postgres.url must name the primary",
    "28": "Postgres refuses the service's user or password",
    "3D000": "Postgres has no database of the name in postgres.url",
    "3F000": _MIGRATE,
    "42501": "Postgres has not granted the service a privilege that it needs",
    "42703": _MIGRATE,
    "42P01": _MIGRATE,
    "53100": "Postgres's disk is full",
    "53200": "Postgres is out of memory",
    "53300": "Postgres has no connection left for the service",
    "XX": "Postgres reports an internal error or damaged data",
}
"""The message for each SQLSTATE, or class of them, that an operator must fix."""


class LedgerUnavailableError(Exception):
    """Postgres did not answer. A write may or may not have happened."""


class LedgerRefusedError(LedgerUnavailableError):
    """Postgres returned an error that retrying won't fix."""

    def __init__(self, reason: str, detail: object = None) -> None:
        super().__init__(reason if detail is None else f"{reason} ({detail})")
        self.reason = reason
        """The cause without any host, role or table name, so it is safe to show to clients."""


class NoSessionError(LedgerUnavailableError):
    """The operation needs a dedicated session, but the settings name only a pooler."""


@asynccontextmanager
async def deadline(seconds: float = DEADLINE_SECONDS) -> AsyncIterator[None]:
    """Limit the block's time, and turn Postgres outages into `LedgerUnavailableError`."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except _PROGRAMMING_ERRORS:
        raise
    except TimeoutError:
        raise LedgerUnavailableError(f"Postgres did not answer within {seconds} s") from None
    except NotPrimaryError:
        raise LedgerRefusedError(_REASONS["25006"]) from None
    except OUTAGES as error:
        state = getattr(error, "sqlstate", None) or ""
        if reason := _REASONS.get(state) or _REASONS.get(state[:2]):
            raise LedgerRefusedError(reason, None if reason is _MIGRATE else error) from error
        raise LedgerUnavailableError(f"Postgres is unavailable: {error}") from error


class Fetcher(Protocol):
    """The pool, or the connection of an open transaction."""

    async def fetch(self, statement: str, /, *arguments: Any) -> list[Any]: ...


class Database:
    """A pool that connects on first use, so that a process can start while Postgres is down."""

    def __init__(
        self, settings: PostgresSettings, pool: "asyncpg.Pool[Any]", connector: Connector
    ) -> None:
        self._settings = settings
        self._pool = pool
        self._connector = connector
        self._search: asyncio.Task[None] | None = None
        self.clock = connector.clock

    @property
    def is_pooled(self) -> bool:
        """Whether `url` is a pooler. This is known after the first statement."""
        return self._connector.is_pooler

    async def fetch(
        self,
        statement: str,
        *arguments: Any,
        seconds: float = DEADLINE_SECONDS,
        keep_plan: bool = False,
    ) -> list[Any]:
        """Run a statement and return its rows. See `ledger.db.planning` for `keep_plan`."""
        async with self._borrow(seconds) as connection:
            # Read now: a connection that a failover closes meanwhile has no attributes.
            commit = connection.is_pooled and connection.commit
            if opening := connection.opening(keep_plan=keep_plan, in_transaction=False):
                await connection.execute("; ".join(opening))
            rows: list[Any] = await connection.fetch(statement, *arguments)
            if commit:
                await connection.execute(commit)
        return rows

    @asynccontextmanager
    async def transaction(
        self, lock: int, *, keep_plan: bool = False, seconds: int = DEADLINE_SECONDS
    ) -> AsyncIterator["asyncpg.Connection[Any]"]:
        """Open a transaction that holds the advisory lock `lock`."""
        async with self._borrow(seconds) as connection:
            commit = connection.commit
            opening = connection.opening(keep_plan=keep_plan, in_transaction=True)
            if seconds != DEADLINE_SECONDS:
                opening += (f"SET LOCAL {name} = '{seconds:d}s'" for name in _TIMEOUTS)
            opening.append(f"SELECT pg_advisory_xact_lock({lock:d})")
            await connection.execute("; ".join(opening))
            yield connection
            await connection.execute(commit)

    @asynccontextmanager
    async def session(self) -> AsyncIterator["asyncpg.Connection[Any]"]:
        """Open a dedicated connection, for LISTEN or a session-level lock."""
        connection = await _open_session(self._connector, self._settings, SESSION)
        try:
            yield connection
        finally:
            connection.terminate()

    async def probe(self, session: "asyncpg.Connection[Any]") -> None:
        """Raise if a session is lost. This also keeps `clock` right."""
        asked_at = clock.steady_time()
        async with self._watched(DEADLINE_SECONDS):
            self.clock.set(await session.fetchval(f"SELECT {clock.READ}"), asked_at)

    def close(self) -> None:
        self._pool.terminate()
        if self._search:
            self._search.cancel()

    @asynccontextmanager
    async def _borrow(self, seconds: float) -> AsyncIterator[Any]:
        async with self._watched(seconds), self._pool.acquire() as connection:
            try:
                yield connection
            except BaseException:
                # A rollback or a cancel request would wait for a server that may be frozen.
                terminate(connection)
                raise

    @asynccontextmanager
    async def _watched(self, seconds: float) -> AsyncIterator[None]:
        """Like `deadline`, but a failover ends the wait for a server that has gone silent."""
        timer = asyncio.get_running_loop().call_later(_SLOW_SECONDS, self._start_search)
        try:
            async with deadline(seconds):
                yield
        finally:
            timer.cancel()

    def _start_search(self) -> None:
        if self._search is None or self._search.done():
            self._search = asyncio.create_task(self._search_for_primary())

    async def _search_for_primary(self) -> None:
        """A connection that reaches another primary closes those to the former one."""
        with suppress(LedgerUnavailableError):
            async with deadline():
                await (await self._connector.connect_for_session({})).close()
        await asyncio.sleep(_SLOW_SECONDS)


@asynccontextmanager
async def open_database(settings: PostgresSettings) -> AsyncIterator[Database]:
    connector = Connector(settings)
    pool = await asyncpg.create_pool(
        min_size=0,
        max_size=settings.pool_size,
        connect=connector.connect,
        reset=_skip_reset,
    )
    with closing(Database(settings, pool, connector)) as database:
        yield database


async def open_session(settings: PostgresSettings) -> "asyncpg.Connection[Any]":
    """Open a dedicated connection with the server's own settings."""
    return await _open_session(Connector(settings), settings, {})


async def _open_session(
    connector: Connector, settings: PostgresSettings, server_settings: Mapping[str, str]
) -> "asyncpg.Connection[Any]":
    async with deadline():
        connection = await connector.connect_for_session(server_settings)
    if not connection.is_pooled:
        return connection
    connection.terminate()
    raise NoSessionError(
        f"postgres.{'direct_url' if settings.direct_url else 'url'} is a pooler such as PgBouncer, "
        "which can't carry LISTEN, the leader's lock or a migration. Set postgres.direct_url to "
        "Postgres itself"
    )


async def check_version(database: Database) -> None:
    """Raise if the schema is too old. A newer one passes: `migrate` runs first in an upgrade."""
    statement = "SELECT FROM ledger.alembic_version WHERE version_num >= $1"
    if not await database.fetch(statement, SCHEMA_VERSION):
        raise LedgerRefusedError(_MIGRATE)


def lock_within_statement(lock: int) -> str:
    """SQL that tries to take an advisory lock, and tells whether the statement may rely on it.

    A statement's snapshot predates a lock that it takes, so it could lack what the last holder
    wrote. That holder got its transaction id before we get ours. So the snapshot is complete if no
    earlier transaction that it hides has committed. The statement must write nothing before this.
    The id is in a subquery, or the planner would assign it early, to estimate the series.
    """
    return f"""
        CASE WHEN pg_try_advisory_xact_lock({lock:d}) THEN NOT EXISTS (
            SELECT FROM (
                SELECT pg_snapshot_xip(pg_current_snapshot())
                UNION ALL
                SELECT generate_series(
                    pg_snapshot_xmax(pg_current_snapshot())::text::bigint,
                    (SELECT pg_current_xact_id())::text::bigint - 1
                )::text::xid8
            ) hidden (id) WHERE pg_xact_status(id) = 'committed'
        ) ELSE false END
    """


def request_lock(seq: int) -> int:
    """Return the advisory lock for a transaction on one request. All other locks are positive."""
    return -seq


def columns(rows: Iterable[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """Transpose rows into the arrays that `unnest` takes."""
    return list(zip(*rows, strict=True))


def fits(column: str, order: str, most: int | str = GROUP_BYTES) -> str:
    """SQL for whether a row fits in a size-limited group. It reads lengths, not values."""
    size = f"coalesce(octet_length({column}), 0)"
    return f"sum({size}) OVER (ORDER BY {order} ROWS UNBOUNDED PRECEDING) - {size} < {most}"


def to_storable(message: str | None) -> str | None:
    """Truncate and escape a message so that a text column can hold it."""
    if message is None:
        return None
    return message[:MAX_MESSAGE_CHARACTERS].encode(errors="replace").decode().replace("\0", "\\0")


async def _skip_reset(_: Any) -> None:
    """Skip the pool's reset, a wasted round trip: connections keep no state that needs it."""
