"""Every live key, held in memory, so that a call needs no Postgres to be let in."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import structlog

from queue_service.base.event_loop import wait_for
from queue_service.ledger.auth import keys
from queue_service.ledger.db import notifier
from queue_service.ledger.db.database import (
    Database,
    LedgerUnavailableError,
    deadline,
    open_database,
)
from queue_service.settings import PostgresSettings

POLL_SECONDS = 1.0
"""How long a revoked key goes on working if the signal of its revocation is lost."""

REST_SECONDS = 0.1
"""The least time between two readings, however many unknown keys ask for one."""

_READ_SECONDS = 2

log = structlog.get_logger()


@dataclass(slots=True)
class _Reading:
    wanted: asyncio.Event = field(default_factory=asyncio.Event)
    over: asyncio.Event = field(default_factory=asyncio.Event)
    outage: LedgerUnavailableError | None = None


class Keyring:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._live: keys.LiveKeys | None = None
        self._next = _Reading()
        self._outage: LedgerUnavailableError | None = None

    async def find(self, secret: str) -> keys.Caller | None:
        """None if the key is not a live one, and `LedgerUnavailableError` if that can't be told."""
        if not keys.is_key(secret):
            return None
        # A hash is looked up, so the time that this takes says nothing of any key.
        return await self.find_hashed(keys.hashed(secret))

    async def find_hashed(self, key_hash: bytes) -> keys.Caller | None:
        if caller := self.held(key_hash):
            return caller
        # A reading that is under way may have begun before the key was made.
        reading = self._next
        reading.wanted.set()
        async with deadline(3 * _READ_SECONDS):
            await reading.over.wait()
        if (caller := self.held(key_hash)) is None and reading.outage:
            raise reading.outage.with_traceback(None)
        return caller

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_reading())
            await notifier.listen(self._database, keys.CHANGED, lambda _: self._next.wanted.set())

    def held(self, key_hash: bytes) -> keys.Caller | None:
        """As of the last reading."""
        return self._live.callers.get(key_hash) if self._live else None

    async def _keep_reading(self) -> None:
        while True:
            reading, self._next = self._next, _Reading()
            reading.outage = self._outage = await self._read()
            reading.over.set()
            await asyncio.sleep(REST_SECONDS)
            await wait_for(self._next.wanted, POLL_SECONDS - REST_SECONDS)

    async def _read(self) -> LedgerUnavailableError | None:
        """Why the keys can't be read, or None."""
        try:
            async with deadline(_READ_SECONDS):
                self._live = await keys.live(self._database, self._live)
        except LedgerUnavailableError as error:
            if self._outage is None:
                log.warning("the keys can't be read, so those known stay valid", cause=str(error))
            return error
        return None


@asynccontextmanager
async def open_keyring(settings: PostgresSettings) -> AsyncIterator[Keyring]:
    """With connections of its own, so that a busy pool can't put off a revocation."""
    async with open_database(settings) as database, asyncio.TaskGroup() as tasks:
        keyring = Keyring(database)
        reading = tasks.create_task(keyring.run())
        yield keyring
        reading.cancel()
