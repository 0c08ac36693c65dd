"""The routes under /v1/messages/batches. A message batch is an ordinary batch of chats."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from queue_service.api.anthropic import batch_input, batch_output
from queue_service.api.anthropic.batch_output import ID_PREFIX, describe
from queue_service.api.anthropic.errors import ERROR_REPLIES
from queue_service.api.anthropic.schemas import BatchBody
from queue_service.api.auth.callers import Tenant
from queue_service.api.bulk.actions import BulkAction
from queue_service.api.http.incoming import IdempotencyKey, header_bytes, openapi_body, sender_of
from queue_service.api.http.replies import reply
from queue_service.api.http.schemas import BulkBody
from queue_service.api.http.sse import JsonLines
from queue_service.api.openai.batch_creation import create_once
from queue_service.api.openai.file_downloads import storage_refusals
from queue_service.api.services import Services, ServicesDep
from queue_service.base import wording
from queue_service.ledger.batches import batches
from queue_service.ledger.batches.batches import BatchRecord, BatchReport, BatchSpec
from queue_service.ledger.files import files
from queue_service.protocol import ids
from queue_service.protocol.bodies import CHAT
from queue_service.protocol.envelope import RefusedError

router = APIRouter(prefix="/v1/messages/batches", tags=["Anthropic's API"], responses=ERROR_REPLIES)


@router.post("", openapi_extra=openapi_body(BatchBody))
async def create_message_batch(
    request: Request, services: ServicesDep, tenant: Tenant, idempotency_key: IdempotencyKey = None
) -> Response:
    """Create a message batch.

    Compatible with Anthropic. Takes up to 100,000 requests in 256 MiB, which have 24 hours to run.
    """
    key = header_bytes(idempotency_key)
    # Refuse before the upload if possible. A repeated key gets its batch whatever the budget.
    if not key and (refusal := services.limits.budget_refusal(tenant)):
        raise refusal
    async with services.store.transfers.place(tenant):
        with storage_refusals():
            file_id, fingerprint, contents = await batch_input.store(request, services, tenant)
    spec = BatchSpec(
        id=ids.batch_from_key(tenant, key) if key else ids.fresh_batch(),
        tenant=tenant,
        fingerprint=fingerprint,
        endpoint=CHAT,
        input_file_id=file_id,
        completion_window="24h",
        metadata=contents.metadata(),
        webhook=services.settings.tenant(tenant).webhook,
        is_message_batch=True,
    )
    try:
        report = await create_once(services, spec, request)
    except RefusedError:
        await files.delete(services.database, tenant, file_id)
        raise
    if report.batch.input_file_id != file_id:  # The call is a repeat.
        await files.delete(services.database, tenant, file_id)
    return reply(await describe(services.database, report))


@router.get("")
async def list_message_batches(
    services: ServicesDep,
    tenant: Tenant,
    after_id: Annotated[str | None, Query(description="List those older than this one.")] = None,
    before_id: Annotated[str | None, Query(description="List those newer than this one.")] = None,
    limit: Annotated[int, Query(ge=1, le=1000, description="The most batches in a page.")] = 20,
) -> Response:
    """List message batches.

    Compatible with Anthropic. Returns the tenant's message batches, newest first.
    """
    if after_id and before_id:
        raise RefusedError("invalid_request", "Give either `after_id` or `before_id`, not both.")
    cursor = None
    if name := after_id or before_id:  # It may have been deleted since the previous page.
        cursor = (await _find(services, tenant, name, even_deleted=True)).batch.id
    database, newer = services.database, bool(before_id)
    found = await batches.message_batches(database, tenant, cursor, limit + 1, newer=newer)
    data = [await describe(database, its) for its in (found[-limit:] if newer else found[:limit])]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return reply({"data": data, "first_id": first, "last_id": last, "has_more": len(found) > limit})


@router.get("/{message_batch_id}")
async def get_message_batch(
    message_batch_id: str, services: ServicesDep, tenant: Tenant
) -> Response:
    """Get a message batch.

    Compatible with Anthropic. Returns its state, and its counts once it has ended.
    """
    return reply(await describe(services.database, await _find(services, tenant, message_batch_id)))


@router.post("/{message_batch_id}/cancel")
async def cancel_message_batch(
    message_batch_id: str, services: ServicesDep, tenant: Tenant
) -> Response:
    """Cancel a message batch.

    Compatible with Anthropic. The results so far are kept.
    """
    batch = (await _find(services, tenant, message_batch_id)).batch
    await batches.cancel(services.database, tenant, batch.id)
    return await get_message_batch(message_batch_id, services, tenant)


@router.get(
    "/{message_batch_id}/results",
    response_class=Response,
    responses={200: {"content": {JsonLines.media_type: {}}}},
)
async def get_message_batch_results(
    message_batch_id: str, services: ServicesDep, tenant: Tenant
) -> Response:
    """Get a message batch's results.

    Compatible with Anthropic. Streams them as JSONL in input order, once the batch has ended.
    """
    batch = await _find_ended(services, tenant, message_batch_id)
    return JsonLines(batch_output.results(services, batch))


@router.delete("/{message_batch_id}")
async def delete_message_batch(
    message_batch_id: str, request: Request, services: ServicesDep, tenant: Tenant
) -> Response:
    """Delete a message batch.

    Compatible with Anthropic. Erases the requests, results and files of a batch that has ended.
    """
    batch, cursor = await _find_ended(services, tenant, message_batch_id), None
    while True:
        lines = BulkBody(batch=batch.id, cursor=cursor)
        erased = await BulkAction(services, tenant, "erase", lines, sender_of(request)).run()
        if not (cursor := erased.cursor):
            break
    for file_id in filter(None, (batch.input_file_id, batch.output_file_id, batch.error_file_id)):
        await files.delete(services.database, tenant, file_id)
    await batches.unlist_message_batch(services.database, batch.id)
    return reply({"id": message_batch_id, "type": "message_batch_deleted"})


async def _find(
    services: Services, tenant: str, name: str, *, even_deleted: bool = False
) -> BatchReport:
    report = await batches.find(services.database, tenant, name.removeprefix(ID_PREFIX))
    if report is None or not (report.batch.is_message_batch or even_deleted):
        message = f"There is no message batch {wording.quoted(name)}."
        raise RefusedError("batch_not_found", message, http_status=404)
    return report


async def _find_ended(services: Services, tenant: str, name: str) -> BatchRecord:
    if (batch := (await _find(services, tenant, name)).batch).ended_at is None:
        raise RefusedError("batch_not_ended", f"{name} has not ended. Wait for it, or cancel it.")
    return batch
