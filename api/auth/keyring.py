"""An in-memory cache of all valid API keys, so that authentication needs no Postgres query."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import structlog

from queue_service.base.event_loop import wait_for
from queue_service.ledger.auth import keys
from queue_service.ledger.db.database import (
    Database,
    LedgerUnavailableError,
    deadline,
    open_database,
)
from queue_service.settings import PostgresSettings

POLL_SECONDS = 1.0
"""How long a revoked key keeps working if the notification of its revocation is lost."""

MIN_INTERVAL_SECONDS = 0.1
"""The minimum time between two refreshes, however many unknown keys trigger one."""

_READ_SECONDS = 2

log = structlog.get_logger()


@dataclass(slots=True)
class _Refresh:
    """One reload of the keys, shared by all the calls that wait for it."""

    wanted: asyncio.Event = field(default_factory=asyncio.Event)
    done: asyncio.Event = field(default_factory=asyncio.Event)
    outage: LedgerUnavailableError | None = None


class Keyring:
    """Looks up API keys in memory, and reloads them on a notification and once a second."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._live: keys.LiveKeys | None = None
        self._next = _Refresh()
        self._outage: LedgerUnavailableError | None = None

    async def find(self, secret: str) -> keys.Caller | None:
        """Return the key's owner, or None if the key is invalid.

        Raises `LedgerUnavailableError` if the key is not cached and Postgres is down.
        """
        if not keys.is_key(secret):
            return None
        # Looking up the hash keeps the timing from revealing anything about a key.
        return await self.find_hashed(keys.hashed(secret))

    async def find_hashed(self, key_hash: bytes) -> keys.Caller | None:
        if caller := self.cached(key_hash):
            return caller
        # Wait for the next refresh: one that is in progress may predate the key.
        refresh = self._next
        refresh.wanted.set()
        async with deadline(3 * _READ_SECONDS):
            await refresh.done.wait()
        if (caller := self.cached(key_hash)) is None and refresh.outage:
            raise refresh.outage.with_traceback(None)
        return caller

    def on_change(self, _payload: str) -> None:
        """Handle a notification that a key was created or revoked."""
        self._next.wanted.set()

    def cached(self, key_hash: bytes) -> keys.Caller | None:
        """The key's owner as of the last refresh. A key expires even while Postgres is down."""
        caller = self._live.callers.get(key_hash) if self._live else None
        return caller if caller and self._database.clock.time() < caller.expires_at else None

    async def run(self) -> None:
        while True:
            refresh, self._next = self._next, _Refresh()
            refresh.outage = self._outage = await self._reload()
            refresh.done.set()
            await asyncio.sleep(MIN_INTERVAL_SECONDS)
            await wait_for(self._next.wanted, POLL_SECONDS - MIN_INTERVAL_SECONDS)

    async def _reload(self) -> LedgerUnavailableError | None:
        """Reload the keys. Return the error if Postgres is unavailable."""
        try:
            async with deadline(_READ_SECONDS):
                self._live = await keys.live(self._database, self._live)
        except LedgerUnavailableError as error:
            if self._outage is None:
                log.warning("can't reload API keys; cached keys stay valid", cause=str(error))
            return error
        return None


@asynccontextmanager
async def open_keyring(settings: PostgresSettings) -> AsyncIterator[Keyring]:
    """Run a keyring on its own connection pool, so a busy main pool can't delay a revocation."""
    async with open_database(settings) as database, asyncio.TaskGroup() as tasks:
        keyring = Keyring(database)
        refresh = tasks.create_task(keyring.run())
        yield keyring
        refresh.cancel()
