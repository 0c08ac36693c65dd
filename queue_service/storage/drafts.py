"""A file while it is written."""

import time
from functools import partial

from queue_service.ledger import files
from queue_service.ledger.database import Database
from queue_service.ledger.files import FileGoneError
from queue_service.storage.outages import ride_out

PART_BYTES = 4 << 20
_RENEW_SECONDS = 60


class Draft:
    """It rides out short outages by itself. Once a write has raised, it can only be discarded."""

    def __init__(self, database: Database, file_id: str, limit: int | None, seconds: float) -> None:
        self.id = file_id
        self._database = database
        self._limit = limit
        self._seconds = seconds
        self._buffer = bytearray()
        self._stored = 0
        self._is_broken = False
        self._kept_at = time.monotonic()

    @property
    def size(self) -> int:
        return self._stored + len(self._buffer)

    async def write(self, data: bytes) -> None:
        self._check()
        rest = memoryview(data)
        while len(rest) >= (room := PART_BYTES - len(self._buffer)):
            self._buffer += rest[:room]
            rest = rest[room:]
            await self._flush()
        self._buffer += rest
        if time.monotonic() - self._kept_at > _RENEW_SECONDS:
            await self.keep()

    async def finish(self) -> None:
        self._check()
        if self._buffer:
            await self._flush()

    async def keep(self) -> None:
        """Give it its whole time again, as writing does."""
        await ride_out(partial(files.keep, self._database, self.id, self._seconds))
        self._kept_at = time.monotonic()

    async def discard(self) -> None:
        """Leave it to the sweep, unless it has been published."""
        self._is_broken = True
        await files.discard(self._database, self.id)

    async def _flush(self) -> None:
        self._is_broken = True
        data, self._buffer = bytes(self._buffer), bytearray()
        await ride_out(partial(self._store, data))
        self._stored += len(data)
        self._is_broken, self._kept_at = False, time.monotonic()

    async def _store(self, data: bytes) -> None:
        await files.append(
            self._database,
            self.id,
            self._stored,
            len(data),
            data,
            limit=self._limit,
            seconds=self._seconds,
        )

    def _check(self) -> None:
        if self._is_broken:
            raise FileGoneError(f"The draft {self.id} has lost a part, or was discarded.")
