"""The routes under /v1/files."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from queue_service.api.auth.callers import Tenant
from queue_service.api.http.incoming import IdempotencyKey, header_bytes
from queue_service.api.http.replies import reply
from queue_service.api.openai.file_downloads import MEDIA_TYPE, download, storage_refusals
from queue_service.api.openai.file_schemas import (
    UPLOAD,
    FileDeletion,
    FileObject,
    FilePage,
    FileQuery,
    file_object,
)
from queue_service.api.openai.file_uploads import Upload
from queue_service.api.services import Services, ServicesDep
from queue_service.base import wording
from queue_service.ledger.files import files
from queue_service.protocol.envelope import RefusedError

router = APIRouter(prefix="/v1/files", tags=["files"])

_BYTES = {MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}}
_CONTENT: dict[int | str, dict[str, Any]] = {
    200: {"description": "The whole file.", "content": _BYTES},
    206: {"description": "The bytes that `Range` asks for.", "content": _BYTES},
}


@router.post("", response_model=FileObject, openapi_extra=UPLOAD)
async def create_file(
    request: Request, services: ServicesDep, tenant: Tenant, idempotency_key: IdempotencyKey = None
) -> Response:
    """Upload a file.

    Takes a multipart form with a file of up to 10 GiB. The reply comes once the whole file is
    stored.
    """
    upload = Upload(request, services, tenant, header_bytes(idempotency_key))
    async with services.store.transfers.place(tenant):
        with storage_refusals():
            return reply(file_object(await upload.take()))


@router.get("", response_model=FilePage)
async def list_files(
    query: Annotated[FileQuery, Query()], services: ServicesDep, tenant: Tenant
) -> Response:
    """List files.

    Returns the tenant's files, ordered by when their uploads began.
    """
    found = await files.page(
        services.database,
        tenant,
        after=query.after,
        purpose=query.purpose,
        newest_first=query.order == "desc",
        limit=query.limit + 1,
    )
    data = [file_object(file) for file in found[: query.limit]]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    ends = {"first_id": first, "last_id": last, "has_more": len(found) > len(data)}
    return reply({"object": "list", "data": data, **ends})


@router.get("/{file_id}", response_model=FileObject)
async def get_file(file_id: str, services: ServicesDep, tenant: Tenant) -> Response:
    """Get a file.

    Returns its name, size, purpose and times.
    """
    return reply(file_object(await _find(services, tenant, file_id)))


@router.get("/{file_id}/content", response_class=Response, responses=_CONTENT)
async def get_file_content(
    file_id: str, request: Request, services: ServicesDep, tenant: Tenant
) -> Response:
    """Download a file.

    Returns its bytes. Send a `Range` header to resume a download.
    """
    return download(services.store, tenant, await _find(services, tenant, file_id), request.headers)


@router.delete("/{file_id}")
async def delete_file(file_id: str, services: ServicesDep, tenant: Tenant) -> FileDeletion:
    """Delete a file.

    A batch that was created from it keeps running.
    """
    if not await files.delete(services.database, tenant, file_id):
        raise _not_found(file_id)
    return FileDeletion(id=file_id)


async def _find(services: Services, tenant: str, file_id: str) -> files.File:
    if (file := await files.find(services.database, tenant, file_id)) is None:
        raise _not_found(file_id)
    return file


def _not_found(file_id: str) -> RefusedError:
    message = f"There is no file {wording.quoted(file_id)}. It may have expired or been deleted."
    return RefusedError("file_not_found", message, param="file_id", http_status=404)
