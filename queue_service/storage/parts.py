"""Write and read one part of a file, wherever its data is."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from queue_service.ledger.db.database import Database, deadline
from queue_service.ledger.files import file_parts, files
from queue_service.ledger.files.files import DraftLimits, FileGoneError
from queue_service.settings import Settings
from queue_service.storage.objects import Buckets


class Parts:
    """Reads and writes parts, in Postgres or in a bucket."""

    def __init__(self, settings: Settings, database: Database, buckets: Buckets) -> None:
        self._database = database
        self._buckets = buckets
        # Many transfers at once must leave most of the pool to other calls.
        self._connections = asyncio.Semaphore(max(1, settings.postgres.pool_size // 4))

    async def write(self, file_id: str, start: int, data: bytes, limits: DraftLimits) -> None:
        """Store a part. Idempotent. The row is written first, so the sweep finds every object."""
        bucket = self._buckets.current
        async with self._turn():
            inline = None if bucket else data
            await files.append(self._database, file_id, start, len(data), inline, limits)
        if not bucket:
            return
        await bucket.put(file_id, start, data)
        try:
            await files.keep(self._database, file_id, limits.seconds)
        except FileGoneError:
            # This process was frozen for so long that the sweep has already deleted the file.
            await bucket.delete(file_id, [start])
            await bucket.clean_up(file_id)
            raise

    async def read(self, file_id: str, offset: int) -> tuple[bytes, int]:
        """Return the data from `offset` to the end of its part, and the file's size."""
        async with self._turn():
            part = await file_parts.part_at(self._database, file_id, offset)
        if part and offset >= part.file_size:
            return b"", part.file_size
        if part and part.start is not None:
            data = part.data
            if part.location:
                data = await self._buckets.at(part.location).get(file_id, part.start)
            if data is not None and len(data) == part.stop - part.start:
                return data[offset - part.start :], part.file_size
        raise FileGoneError(f"The content of {file_id} is gone.")

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        async with deadline():
            await self._connections.acquire()
        try:
            yield
        finally:
            self._connections.release()
