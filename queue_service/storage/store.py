"""Write and read the content of files."""

from collections.abc import AsyncGenerator
from functools import partial

from queue_service.ledger import file_parts, files
from queue_service.ledger.database import Database
from queue_service.ledger.files import FileGoneError
from queue_service.settings import Settings
from queue_service.storage.drafts import Draft
from queue_service.storage.outages import StorageUnavailableError, ride_out

__all__ = ["Draft", "FileGoneError", "StorageUnavailableError", "Store"]

UPLOAD_SECONDS = 600
"""How long a silent upload lasts. It takes up its tenant's room until then."""
OUTPUT_SECONDS = 24 * 3600
_HELD_SECONDS = 10


class Store:
    def __init__(self, settings: Settings, database: Database) -> None:
        self._settings = settings
        self._database = database

    async def draft(self, tenant: str, *, is_limited: bool) -> Draft:
        """An upload is limited to its tenant's room. Any other draft may be silent for a day."""
        limit = self._settings.tenant(tenant).max_stored_bytes if is_limited else None
        seconds = UPLOAD_SECONDS if is_limited else OUTPUT_SECONDS
        file_id = await files.begin(self._database, tenant, None, seconds)
        return Draft(self._database, file_id, limit, seconds)

    async def read(self, file_id: str, start: int = 0) -> AsyncGenerator[bytes, None]:
        """The content from `start`, listed or not. Once it flows, short outages are ridden out."""
        data, size = await self._read_part(file_id, start)
        while data:
            yield data
            if (start := start + len(data)) >= size:
                return
            data, size = await ride_out(partial(self._read_part, file_id, start))

    async def sweep(self) -> None:
        while due := await file_parts.due(self._database):
            for file_id, _ in due:
                await files.expire(self._database, file_id)
                if not await file_parts.is_free(self._database, file_id):
                    await file_parts.postpone(self._database, file_id, _HELD_SECONDS)
                    continue
                while starts := await file_parts.first_parts(self._database, file_id):
                    await file_parts.drop_parts(self._database, file_id, starts[-1])
                await file_parts.drop_file(self._database, file_id)

    async def _read_part(self, file_id: str, offset: int) -> tuple[bytes, int]:
        """From `offset` to the end of its part, and the size of the file."""
        part = await file_parts.part_at(self._database, file_id, offset)
        if part and offset >= part.file_size:
            return b"", part.file_size
        if not part or part.start is None or part.data is None:
            raise FileGoneError(f"The content of {file_id} is gone.")
        return part.data[offset - part.start :], part.file_size
