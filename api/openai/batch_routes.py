"""The routes under /v1/batches."""

import hashlib
from collections.abc import AsyncGenerator
from dataclasses import fields, replace
from typing import Annotated, Any

import orjson
from fastapi import APIRouter, Query, Request, Response

from queue_service.acceptance.rules import check_webhook
from queue_service.api.auth.callers import Tenant
from queue_service.api.http.incoming import (
    IdempotencyKey,
    header_bytes,
    openapi_body,
    read_model,
    trace_group_of,
)
from queue_service.api.http.sse import EventStream
from queue_service.api.openai.batch_schemas import (
    BatchObject,
    BatchPage,
    CreateBatchBody,
    RetryBatchBody,
    batch_object,
    to_seconds,
)
from queue_service.api.reads.batches import find_batch
from queue_service.api.services import Services, ServicesDep
from queue_service.base import wording
from queue_service.ledger.batches import batch_lines, batch_output, batches
from queue_service.ledger.batches.batches import BatchReport, BatchSpec
from queue_service.ledger.files import files
from queue_service.protocol import ids
from queue_service.protocol.envelope import RefusedError
from queue_service.telemetry import tracing
from queue_service.telemetry.tracing import Span

router = APIRouter(prefix="/v1/batches", tags=["batches"])


class JsonLines(EventStream):
    """Streams JSON Lines in the way that `EventStream` streams frames."""

    media_type = "application/jsonl"


_LINES: dict[str, Any] = {"content": {JsonLines.media_type: {}}}


@router.post("", openapi_extra=openapi_body(CreateBatchBody))
async def create_batch(
    request: Request, services: ServicesDep, tenant: Tenant, idempotency_key: IdempotencyKey = None
) -> BatchObject:
    """Create a batch.

    Runs each line of an uploaded JSONL file as a request. The file is validated after the reply,
    and an invalid file makes the batch `failed`.
    """
    asked = await read_model(request, CreateBatchBody)
    order = BatchSpec(
        **_identity(tenant, idempotency_key, asked.model_dump()),
        endpoint=asked.endpoint,
        input_file_id=asked.input_file_id,
        completion_window=asked.completion_window,
        run_order=asked.order,
        metadata=None if asked.metadata is None else orjson.dumps(asked.metadata),
        webhook=asked.webhook or services.settings.tenant(tenant).webhook,
        priority=asked.priority,
        output_seconds=asked.output_expires_after.seconds if asked.output_expires_after else None,
    )
    return batch_object(await _create_once(services, order, request))


@router.get("")
async def list_batches(
    services: ServicesDep,
    tenant: Tenant,
    after: Annotated[str | None, Query(description="The previous page's `last_id`.")] = None,
    limit: Annotated[int, Query(ge=1, le=100, description="The most batches in a page.")] = 20,
) -> BatchPage:
    """List batches.

    Returns the tenant's batches, newest first.
    """
    if after is not None:
        await find_batch(services.database, tenant, after)
    found = await batches.listing(services.database, tenant, after, limit + 1)
    data = [batch_object(report) for report in found[:limit]]
    first, last = (data[0].id, data[-1].id) if data else (None, None)
    return BatchPage(data=data, first_id=first, last_id=last, has_more=len(found) > limit)


@router.get("/{batch_id}")
async def get_batch(batch_id: str, services: ServicesDep, tenant: Tenant) -> BatchObject:
    """Get a batch.

    Returns its state, counts, progress and output files.
    """
    return batch_object(await find_batch(services.database, tenant, batch_id))


@router.post("/{batch_id}/cancel")
async def cancel_batch(batch_id: str, services: ServicesDep, tenant: Tenant) -> BatchObject:
    """Cancel a batch.

    No more lines start, and running lines are stopped. The results so far are kept.
    """
    await batches.cancel(services.database, tenant, batch_id)
    report = await find_batch(services.database, tenant, batch_id)
    if report.batch.cancelling_at is None:
        message = f"The batch is {report.batch.status}, so it can no longer be cancelled."
        raise RefusedError("batch_not_cancellable", message, http_status=409)
    return batch_object(report)


@router.post("/{batch_id}/retry", openapi_extra=openapi_body(RetryBatchBody, required=False))
async def retry_batch(
    batch_id: str,
    request: Request,
    services: ServicesDep,
    tenant: Tenant,
    idempotency_key: IdempotencyKey = None,
) -> BatchObject:
    """Retry a batch's failed lines.

    Creates a new batch from the lines in the error file of a batch that has ended.
    """
    changes = (await read_model(request, RetryBatchBody)).model_dump(exclude_none=True)
    first = (await find_batch(services.database, tenant, batch_id)).batch
    if first.error_file_id is None:
        fact = "has no error file" if first.ended_at else "has not ended"
        message = f"The batch is {first.status} and {fact}, so it has no lines to retry."
        raise RefusedError("nothing_to_retry", message, http_status=409)
    identity = _identity(tenant, idempotency_key, [batch_id, changes])
    if "metadata" in changes:
        changes["metadata"] = orjson.dumps(changes["metadata"])
    order = BatchSpec(
        **{f.name: getattr(first, f.name) for f in fields(BatchSpec)} | identity | changes
    )
    retry = replace(order, retry_of=first.id, only_file_id=first.error_file_id)
    return batch_object(await _create_once(services, retry, request))


@router.get("/{batch_id}/results", response_class=Response, responses={200: _LINES})
async def get_results(
    batch_id: str,
    services: ServicesDep,
    tenant: Tenant,
    after: Annotated[int, Query(ge=0, le=ids.LAST_LINE, description="Start after this line.")] = 0,
) -> Response:
    """Get a batch's results so far.

    Streams the lines that have ended, including failed ones, as JSONL in input order. The batch may
    still be running.
    """
    await find_batch(services.database, tenant, batch_id)
    return JsonLines(_ended_lines(services, tenant, batch_id, after))


async def _ended_lines(
    services: Services, tenant: str, batch_id: str, after: int
) -> AsyncGenerator[bytes]:
    line: int | None = after
    async with services.store.transfers.place(tenant):
        while line is not None:
            ended, line = await batch_lines.ended_after(services.database, batch_id, line)
            if ended or line is None:
                yield b"".join(map(batch_output.encode, ended))


def _identity(tenant: str, key: str | None, asked: Any) -> dict[str, Any]:
    return {
        "id": ids.batch_from_key(tenant, header_bytes(key)) if key else ids.fresh_batch(),
        "tenant": tenant,
        "fingerprint": hashlib.sha256(orjson.dumps(asked, option=orjson.OPT_SORT_KEYS)).digest(),
    }


async def _create_once(services: Services, order: BatchSpec, request: Request) -> BatchReport:
    """Create the batch, or return the one that this idempotency key already created.

    The lookup comes first, because the input file may have been deleted since.
    """
    report = await batches.find(services.database, order.tenant, order.id)
    if report is None:
        about = tracing.base_attributes(order.id, order.tenant)
        span = Span.begin("accept", trace_group_of(request).parent, about)
        report = await _create(services, replace(order, trace=span.traceparent))
        span.end()
    if report.batch.fingerprint != order.fingerprint:
        message = f"This idempotency key belongs to {order.id}, which has another body."
        raise RefusedError("idempotency_conflict", message, http_status=409)
    return report


async def _create(services: Services, order: BatchSpec) -> BatchReport:
    check_webhook(order.webhook, services.settings)
    await _check_file(services, order.tenant, order.input_file_id, "batch")
    if order.only_file_id:
        await _check_file(services, order.tenant, order.only_file_id, "batch_output")
    try:
        return await batches.create(services.database, order, to_seconds(order.completion_window))
    except batches.TooManyBatchesError:
        message = f"A tenant can have {batches.MAX_OPEN_BATCHES:,} batches that have not ended."
        raise RefusedError("too_many_batches", message, http_status=429) from None


async def _check_file(services: Services, tenant: str, file_id: str, purpose: str) -> None:
    named = wording.quoted(file_id)
    if (file := await files.find(services.database, tenant, file_id)) is None:
        message = f"There is no file {named}. It may have expired, or been deleted."
        raise RefusedError("file_not_found", message, param="input_file_id", http_status=404)
    if file.purpose != purpose:
        message = f"The file {named} has the purpose {file.purpose!r}, and not {purpose!r}."
        raise RefusedError("invalid_request", message, param="input_file_id")
