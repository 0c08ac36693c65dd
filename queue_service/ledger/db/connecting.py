"""Connect to Postgres directly, or through a pooler such as PgBouncer in transaction mode.

A pooler assigns a server session for one transaction. Any state left in that session (a setting, a
prepared statement, a LISTEN, a lock) passes to another client. So through a pooler every statement
is unnamed, and runs in a transaction that applies its own settings.
"""

from collections.abc import Mapping
from typing import Any, cast

import asyncpg

from queue_service.ledger.db.planning import EACH_CALL, PlanCache
from queue_service.settings import PostgresSettings

DEADLINE_SECONDS = 10
APPLICATION = "queue-service"

_MARK = {"plan_cache_mode": EACH_CALL}
SESSION = _MARK | {
    # A statement that has waited for a lock must see what its last holder wrote.
    "default_transaction_isolation": "read committed",
    # A burst makes the statistics stale, and a plan based on them would scan a whole table.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    # These two cost more to start than any of our statements takes.
    "jit": "off",
    "max_parallel_workers_per_gather": "0",
    # A client that is frozen or cut off must not keep its locks.
    "idle_in_transaction_session_timeout": f"{DEADLINE_SECONDS}s",
    "statement_timeout": f"{DEADLINE_SECONDS}s",
}
_BEGIN_POOLED = [
    "BEGIN ISOLATION LEVEL READ COMMITTED",
    *(f"SET LOCAL {name} = '{value}'" for name, value in SESSION.items()),
]

# Only a dedicated session has a setting from our startup message. A pooler rejects or drops that
# setting, and a plain proxy passes it on.
_IS_DEDICATED = "SELECT FROM pg_settings WHERE name = 'plan_cache_mode' AND source = 'client'"

# LZ4 stores a large body several times as fast as the default, but not every build has it.
_HAS_LZ4 = """
    SELECT FROM pg_settings
    WHERE name = 'default_toast_compression' AND source = 'default' AND 'lz4' = ANY (enumvals)
"""
_USE_LZ4 = "default_toast_compression = lz4"


class Connection(asyncpg.Connection):
    """A direct connection to Postgres."""

    __slots__ = ("_begin_pooled", "_plan_cache")
    is_pooled = False
    commit = "COMMIT"

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._plan_cache = PlanCache(is_pooled=self.is_pooled)
        self._begin_pooled = _BEGIN_POOLED

    async def prefer_lz4(self) -> None:
        if await self.execute(_HAS_LZ4) != "SELECT 1":
            return
        if self.is_pooled:
            self._begin_pooled = [*_BEGIN_POOLED, f"SET LOCAL {_USE_LZ4}"]
        else:
            await self.execute(f"SET {_USE_LZ4}")

    def opening(self, *, keep_plan: bool, in_transaction: bool) -> list[str]:
        """Return the statements to run first. Through a pooler they always begin a transaction."""
        begin = self._begin_pooled if self.is_pooled else ["BEGIN"] * in_transaction
        return [*begin, *self._plan_cache.change(keep_plan)]


class PooledConnection(Connection):
    """A connection through a pooler. It must be opened with `statement_cache_size=0`."""

    __slots__ = ()
    is_pooled = True
    # Before it looks up a new type, asyncpg turns JIT off for the whole session.
    commit = "RESET jit; COMMIT"


class Connector:
    """Opens a pool's connections, and remembers whether `url` turned out to be a pooler."""

    def __init__(self, settings: PostgresSettings) -> None:
        self._url = settings.url.get_secret_value()
        self.is_pooler = settings.session_url != settings.url

    async def connect(self, *_: Any, **__: Any) -> Any:
        connection = await self._open()
        try:
            await connection.prefer_lz4()
        except BaseException:
            connection.terminate()
            raise
        return connection

    async def _open(self) -> Any:
        if not self.is_pooler and (connection := await dedicated_session(self._url, SESSION)):
            return connection
        self.is_pooler = True
        return await _connect(
            self._url,
            server_settings={"application_name": APPLICATION},
            connection_class=PooledConnection,
            statement_cache_size=0,
        )


async def dedicated_session(
    url: str, settings: Mapping[str, str]
) -> "asyncpg.Connection[Any] | None":
    """Open a dedicated session with these settings, or return None if `url` is a pooler."""
    try:
        first = {"application_name": APPLICATION, **_MARK, **settings}
        connection = await _connect(url, server_settings=first, connection_class=Connection)
    except asyncpg.ProtocolViolationError as error:
        if "startup parameter" in str(error):
            return None
        raise
    try:
        # With no arguments, `execute` prepares nothing.
        if await connection.execute(_IS_DEDICATED) == "SELECT 1":
            return connection
    except BaseException:
        connection.terminate()
        raise
    connection.terminate()
    return None


async def _connect(url: str, **options: Any) -> "asyncpg.Connection[Any]":
    try:
        return cast("asyncpg.Connection[Any]", await asyncpg.connect(url, **options))
    except FileNotFoundError:  # OpenSSL's error doesn't name the file.
        raise OSError("the URL's sslrootcert, sslcert, sslkey or socket does not exist") from None
