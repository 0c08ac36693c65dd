"""Stream an upload into the file store, and publish it once it is complete."""

import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

import orjson
from fastapi import Request

from queue_service.api.openai import file_schemas
from queue_service.api.openai.file_forms import FILE, MAX_OVERHEAD_BYTES, Form
from queue_service.api.services import Services
from queue_service.ledger.db.database import LedgerUnavailableError
from queue_service.ledger.files import files, upload_keys
from queue_service.ledger.files.files import File, FileGoneError, StorageQuotaError
from queue_service.protocol.envelope import RefusedError
from queue_service.protocol.limits import MAX_FILE_BYTES
from queue_service.storage.drafts import DraftFile
from queue_service.storage.outages import retry_transfer


class Upload:
    """One call to `POST /v1/files`."""

    def __init__(self, request: Request, services: Services, tenant: str, key: bytes) -> None:
        self._form = Form(request, file_schemas.check_field)
        self._least_size = int(request.headers.get("content-length", 0)) - MAX_OVERHEAD_BYTES
        self._services = services
        self._tenant = tenant
        self._key = key
        self._digest = hashlib.sha256()

    async def take(self) -> File:
        _check_size(self._least_size)
        database = self._services.database
        # A repeated upload is only compared with the first, so it needs no storage.
        if self._key and (first := await upload_keys.find(database, self._tenant, self._key)):
            await self._read()
            return self._check_same(first)
        async with new_file(self._services, self._tenant, FILE, self._least_size) as draft:
            await self._read(draft.write)
            await draft.finish()
            return await retry_transfer(partial(self._publish, draft.id))

    async def _read(self, write: Callable[[bytes], Awaitable[None]] | None = None) -> None:
        size = 0
        async for piece in self._form.content():
            _check_size(size := size + len(piece))
            if self._key:
                self._digest.update(piece)
            if write:
                await write(piece)
        file_schemas.check_complete(self._form.fields)

    async def _publish(self, file_id: str) -> File:
        database, longest = self._services.database, self._services.settings.retention.files
        seconds = min(float(self._form.fields.get(file_schemas.SECONDS, longest)), longest)
        purpose, name = self._form.fields["purpose"], self._form.filename or ""
        publish = partial(
            files.publish, file_id=file_id, purpose=purpose, filename=name, seconds=seconds
        )
        if not self._key:
            return await publish(database)
        return self._check_same(
            await upload_keys.publish_once(
                database, self._tenant, self._key, self._fingerprint(), publish
            )
        )

    def _fingerprint(self) -> str:
        facts = [self._digest.hexdigest(), self._form.filename, sorted(self._form.fields.items())]
        return hashlib.sha256(orjson.dumps(facts)).hexdigest()

    def _check_same(self, first: upload_keys.KeyedUpload) -> File:
        if first.fingerprint != self._fingerprint():
            message = f"This idempotency key belongs to {first.file.id}, which was another upload."
            raise RefusedError("idempotency_conflict", message, http_status=409)
        return first.file


@asynccontextmanager
async def new_file(
    services: Services, tenant: str, param: str, least_size: int = 0
) -> AsyncIterator[DraftFile]:
    """Yield a draft within the tenant's quota. It is discarded unless the block publishes it."""
    limit = services.settings.tenant(tenant).max_stored_bytes
    try:
        if await files.stored_bytes(services.database, tenant) + least_size > limit:
            raise StorageQuotaError
        draft = await services.store.draft(tenant, limit=limit)
        try:
            yield draft
        finally:
            with suppress(LedgerUnavailableError):  # An unpublished file then expires by itself.
                await draft.discard()
    except StorageQuotaError:
        message = (
            f"This file would take the tenant's files past their limit of {limit:,} bytes "
            "(max_stored_bytes). Delete some first."
        )
        raise RefusedError("storage_full", message, param=param, http_status=413) from None
    except FileGoneError:
        message = "The upload expired because the service stalled for too long. Try again."
        raise RefusedError("unavailable", message, http_status=503) from None


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        message = f"The file is over the limit of {MAX_FILE_BYTES >> 30} GiB."
        raise RefusedError("file_too_large", message, param=FILE, http_status=413)
