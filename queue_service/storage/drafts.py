"""Write a new file part by part."""

import asyncio
import time
from functools import partial

from queue_service.ledger.db.database import Database, LedgerUnavailableError
from queue_service.ledger.files import files
from queue_service.ledger.files.files import DraftLimits, FileGoneError
from queue_service.storage.outages import retry_transfer
from queue_service.storage.parts import Parts

PART_BYTES = 4 << 20
_RENEW_SECONDS = 60
_LATE_WRITE_SECONDS = 120
"""An abandoned write may still reach the store, so the sweep waits this long."""


class DraftFile:
    """A file that is being written. After its first part, writes retry through short outages.

    Once a write raises, the draft can't be used again.
    """

    def __init__(self, database: Database, parts: Parts, file_id: str, limits: DraftLimits) -> None:
        self.id = file_id
        self._database = database
        self._parts = parts
        self._limits = limits
        self._buffer = bytearray()
        self._stored = 0
        self._is_broken = self._may_write_late = False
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
        """Renew the draft's lifetime, as a write does."""
        await retry_transfer(partial(files.keep, self._database, self.id, self._limits.seconds))
        self._kept_at = time.monotonic()

    async def discard(self) -> None:
        """Leave it to the sweep, unless it has been published."""
        self._is_broken = True
        await files.discard(
            self._database, self.id, _LATE_WRITE_SECONDS if self._may_write_late else 0
        )

    async def _flush(self) -> None:
        self._is_broken = True
        data, self._buffer = bytes(self._buffer), bytearray()
        write = partial(self._parts.write, self.id, self._stored, data, self._limits)
        try:
            # Nothing is lost if the first part fails, so report that error at once.
            await (retry_transfer(write) if self._stored else write())
        except (LedgerUnavailableError, asyncio.CancelledError):
            self._may_write_late = True
            raise
        self._stored += len(data)
        self._is_broken, self._kept_at = False, time.monotonic()

    def _check(self) -> None:
        if self._is_broken:
            raise FileGoneError(f"The unfinished file {self.id} has lost a part, or was discarded.")
