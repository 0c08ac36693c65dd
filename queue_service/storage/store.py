"""Write and read the content of files."""

from collections.abc import AsyncGenerator
from functools import partial

from queue_service.ledger.db.database import Database
from queue_service.ledger.files import files
from queue_service.ledger.files.files import DraftLimits
from queue_service.settings import Settings
from queue_service.storage.drafts import DraftFile
from queue_service.storage.objects import Buckets
from queue_service.storage.outages import retry_transfer
from queue_service.storage.parts import Parts
from queue_service.storage.sweeping import sweep
from queue_service.storage.transfers import Transfers

UPLOAD_SECONDS = 600
"""How long an idle upload lasts. It counts against its tenant's quota until then."""
OUTPUT_SECONDS = 24 * 3600


class FileStore:
    """Creates, reads and sweeps the content of files."""

    def __init__(self, settings: Settings, database: Database) -> None:
        self._settings = settings
        self._database = database
        self._buckets = Buckets(settings.files)
        self._parts = Parts(settings, database, self._buckets)
        self.transfers = Transfers()

    async def draft(self, tenant: str, *, limit: int | None) -> DraftFile:
        """Start a file. An upload has the tenant's limit on bytes. Others may idle for a day."""
        seconds = OUTPUT_SECONDS if limit is None else UPLOAD_SECONDS
        file_id = await files.begin(self._database, tenant, self._settings.files.url, seconds)
        return DraftFile(self._database, self._parts, file_id, DraftLimits(limit, seconds))

    async def read(self, file_id: str, start: int = 0) -> AsyncGenerator[bytes]:
        """Yield the content from `start`, listed or not. Retries outages after the first part."""
        data, size = await self._parts.read(file_id, start)
        while data:
            yield data
            if (start := start + len(data)) >= size:
                return
            data, size = await retry_transfer(partial(self._parts.read, file_id, start))

    async def sweep(self) -> None:
        await sweep(self._database, self._buckets)
