"""Remove the content of files that are deleted, expired or abandoned."""

import structlog

from queue_service.ledger.db.database import Database
from queue_service.ledger.files import file_parts, files
from queue_service.storage.objects import Bucket, Buckets
from queue_service.storage.outages import OtherStoreError, StorageUnavailableError

_HELD_SECONDS = 10
_OUTAGE_SECONDS = 60
_OTHER_STORE_SECONDS = 3600

log = structlog.get_logger()


async def sweep(database: Database, buckets: Buckets) -> None:
    """Delete expired files. Postpone those that can't go yet, so they don't block the rest."""
    pauses: dict[str | None, float] = {}
    while due := await file_parts.due(database):
        for file_id, location in due:
            await files.expire(database, file_id)
            if location in pauses or not await file_parts.is_free(database, file_id):
                await file_parts.postpone(database, file_id, pauses.get(location, _HELD_SECONDS))
                continue
            try:
                await _remove(database, buckets.at(location) if location else None, file_id)
            except StorageUnavailableError as error:
                log.warning("old files can't be removed yet", cause=str(error))
                is_lasting = isinstance(error, OtherStoreError)
                pauses[location] = _OTHER_STORE_SECONDS if is_lasting else _OUTAGE_SECONDS


async def _remove(database: Database, bucket: Bucket | None, file_id: str) -> None:
    """Delete a file. Each object goes before its row, so a crash here orphans nothing."""
    while starts := await file_parts.first_parts(database, file_id):
        if bucket:
            await bucket.delete(file_id, starts)
        await file_parts.drop_parts(database, file_id, starts[-1])
    if bucket:
        await bucket.clean_up(file_id)
    await file_parts.drop_file(database, file_id)
