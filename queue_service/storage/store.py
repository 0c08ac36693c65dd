"""Write and read the content of files."""

from collections.abc import AsyncGenerator
from functools import partial

from queue_service.ledger.db.database import Database
from queue_service.ledger.files import files
from queue_service.ledger.files.files import Terms
from queue_service.settings import Settings
from queue_service.storage.drafts import Draft
from queue_service.storage.objects import Buckets
from queue_service.storage.outages import ride_out
from queue_service.storage.parts import Parts
from queue_service.storage.sweeping import sweep
from queue_service.storage.transfers import Transfers

UPLOAD_SECONDS = 600
"""How long a silent upload lasts. It takes up its tenant's room until then."""
OUTPUT_SECONDS = 24 * 3600


class Store:
    def __init__(self, settings: Settings, database: Database) -> None:
        self._settings = settings
        self._database = database
        self._buckets = Buckets(settings.files)
        self._parts = Parts(settings, database, self._buckets)
        self.transfers = Transfers()

    async def draft(self, tenant: str, *, is_limited: bool) -> Draft:
        """An upload is limited to its tenant's room. Any other draft may be silent for a day."""
        limit = self._settings.tenant(tenant).max_stored_bytes if is_limited else None
        seconds = UPLOAD_SECONDS if is_limited else OUTPUT_SECONDS
        file_id = await files.begin(self._database, tenant, self._settings.files.url, seconds)
        return Draft(self._database, self._parts, file_id, Terms(limit, seconds))

    async def read(self, file_id: str, start: int = 0) -> AsyncGenerator[bytes]:
        """The content from `start`, listed or not. Once it flows, short outages are ridden out."""
        data, size = await self._parts.read(file_id, start)
        while data:
            yield data
            if (start := start + len(data)) >= size:
                return
            data, size = await ride_out(partial(self._parts.read, file_id, start))

    async def sweep(self) -> None:
        await sweep(self._database, self._buckets)
