"""The routes under /v1/batches."""

import hashlib
from collections.abc import AsyncGenerator
from dataclasses import fields, replace
from typing import Annotated, Any

import orjson
from fastapi import APIRouter, Query, Request, Response

from queue_service.api.auth.callers import Tenant
from queue_service.api.http.incoming import (
    IdempotencyKey,
    header_bytes,
    openapi_body,
    read_model,
)
from queue_service.api.http.sse import JsonLines
from queue_service.api.openai.batch_creation import create_once
from queue_service.api.openai.batch_schemas import (
    BatchObject,
    BatchPage,
    CreateBatchBody,
    RetryBatchBody,
    batch_object,
)
from queue_service.api.reads.batches import find_batch
from queue_service.api.services import Services, ServicesDep
from queue_service.ledger.batches import batch_lines, batch_output, batches
from queue_service.ledger.batches.batches import BatchReport, BatchSpec
from queue_service.protocol import ids
from queue_service.protocol.envelope import RefusedError

router = APIRouter(prefix="/v1/batches", tags=["batches"])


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
    spec = BatchSpec(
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
    return _describe(services, await create_once(services, spec, request))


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
    data = [_describe(services, report) for report in found[:limit]]
    first, last = (data[0].id, data[-1].id) if data else (None, None)
    return BatchPage(data=data, first_id=first, last_id=last, has_more=len(found) > limit)


@router.get("/{batch_id}")
async def get_batch(batch_id: str, services: ServicesDep, tenant: Tenant) -> BatchObject:
    """Get a batch.

    Returns its state, counts, progress and output files.
    """
    return _describe(services, await find_batch(services.database, tenant, batch_id))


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
    return _describe(services, report)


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
    spec = BatchSpec(
        **{f.name: getattr(first, f.name) for f in fields(BatchSpec)} | identity | changes
    )
    retry = replace(
        spec, retry_of=first.id, only_file_id=first.error_file_id, is_message_batch=False
    )
    return _describe(services, await create_once(services, retry, request))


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


def _describe(services: Services, report: BatchReport) -> BatchObject:
    batch = report.batch
    return batch_object(report, None if batch.ended_at else services.limits.why_held(batch.tenant))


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
