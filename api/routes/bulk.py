"""The routes that act on every request that a selector matches."""

from fastapi import APIRouter, Request

from queue_service.api.auth.callers import Tenant
from queue_service.api.bulk.actions import BulkAction
from queue_service.api.http.incoming import (
    IdempotencyKey,
    header_bytes,
    openapi_body,
    read_model,
    trace_group_of,
)
from queue_service.api.http.schemas import BulkBody, BulkReply, BulkRetryBody
from queue_service.api.services import ServicesDep
from queue_service.protocol.envelope import RefusedError, with_header_key

router = APIRouter(prefix="/v1/requests", tags=["requests"])


@router.post("/cancel", openapi_extra=openapi_body(BulkBody))
async def cancel_many(request: Request, services: ServicesDep, tenant: Tenant) -> BulkReply:
    """Cancel many requests.

    Cancels the unfinished requests that match. While the reply has `has_more`, call again with its
    `cursor`.
    """
    return await BulkAction(services, tenant, "cancel", await read_model(request, BulkBody)).run()


@router.post("/retry", openapi_extra=openapi_body(BulkRetryBody))
async def retry_many(
    request: Request, services: ServicesDep, tenant: Tenant, idempotency_key: IdempotencyKey = None
) -> BulkReply:
    """Retry many requests.

    Creates a new request from each ended request that matches. While the reply has `has_more`, call
    again with its `cursor`.
    """
    body = await read_model(request, BulkRetryBody)
    if "idempotency_key" in body.changes:
        message = "changes: each retry has a key of its own. Give `idempotency_key` beside them."
        raise RefusedError("invalid_request", message, param="changes")
    key = with_header_key({"idempotency_key": body.idempotency_key}, header_bytes(idempotency_key))
    keyed = body.model_copy(update=key)
    return await BulkAction(services, tenant, "retry", keyed, trace_group_of(request)).run()


@router.post("/erase", openapi_extra=openapi_body(BulkBody))
async def erase_many(request: Request, services: ServicesDep, tenant: Tenant) -> BulkReply:
    """Erase many requests.

    Erases the requests that match, in any state. While the reply has `has_more`, call again with
    its `cursor`.
    """
    return await BulkAction(services, tenant, "erase", await read_model(request, BulkBody)).run()
