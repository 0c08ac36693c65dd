"""The routes that act on every request that a selector matches."""

from fastapi import APIRouter, Request

from queue_service.api.auth.callers import Tenant
from queue_service.api.bulk.actions import Bulk
from queue_service.api.http.incoming import IdempotencyKey, as_sent, body_of, family_of, read_order
from queue_service.api.http.schemas import BulkOrder, BulkPart, RetryOrder
from queue_service.api.services import Using
from queue_service.protocol.envelope import RefusedError, with_header_key

router = APIRouter(prefix="/v1/requests", tags=["requests"])


@router.post("/cancel", openapi_extra=body_of(BulkOrder))
async def cancel_many(request: Request, services: Using, tenant: Tenant) -> BulkPart:
    """Cancel many requests.

    Cancels the unfinished requests that match. While the reply has `has_more`, call again with its
    `cursor`.
    """
    return await Bulk(services, tenant, "cancel", await read_order(request, BulkOrder)).run()


@router.post("/retry", openapi_extra=body_of(RetryOrder))
async def retry_many(
    request: Request, services: Using, tenant: Tenant, idempotency_key: IdempotencyKey = None
) -> BulkPart:
    """Retry many requests.

    Creates a new request from each ended request that matches. While the reply has `has_more`, call
    again with its `cursor`.
    """
    order = await read_order(request, RetryOrder)
    if "idempotency_key" in order.changes:
        message = "changes: each retry has a key of its own. Give `idempotency_key` beside them."
        raise RefusedError("invalid_request", message, param="changes")
    key = with_header_key({"idempotency_key": order.idempotency_key}, as_sent(idempotency_key))
    keyed = order.model_copy(update=key)
    return await Bulk(services, tenant, "retry", keyed, family_of(request)).run()


@router.post("/erase", openapi_extra=body_of(BulkOrder))
async def erase_many(request: Request, services: Using, tenant: Tenant) -> BulkPart:
    """Erase many requests.

    Erases the requests that match, in any state. While the reply has `has_more`, call again with
    its `cursor`.
    """
    return await Bulk(services, tenant, "erase", await read_order(request, BulkOrder)).run()
