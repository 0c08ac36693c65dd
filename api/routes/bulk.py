"""The routes that act on every request that a selector matches."""

from fastapi import APIRouter, Request

from queue_service.api import admins
from queue_service.api.bulk.actions import BulkAction
from queue_service.api.http.incoming import (
    IdempotencyKey,
    header_bytes,
    openapi_body,
    read_model,
    sender_of,
)
from queue_service.api.http.schemas import BulkBody, BulkReply, BulkRetryBody
from queue_service.api.reads.models import with_listed_model
from queue_service.api.services import Services, ServicesDep
from queue_service.protocol.envelope import RefusedError, with_header_key
from queue_service.protocol.selector import Action

router = APIRouter(prefix="/v1/requests", tags=["requests"])


@router.post("/cancel", openapi_extra=openapi_body(BulkBody))
async def cancel_many(request: Request, services: ServicesDep) -> BulkReply:
    """Cancel many requests.

    Cancels the unfinished requests that match. While the reply has `has_more`, call again with its
    `cursor`.
    """
    return await _run(request, services, "cancel", await read_model(request, BulkBody))


@router.post("/retry", openapi_extra=openapi_body(BulkRetryBody))
async def retry_many(
    request: Request, services: ServicesDep, idempotency_key: IdempotencyKey = None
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
    return await _run(request, services, "retry", keyed)


@router.post("/erase", openapi_extra=openapi_body(BulkBody))
async def erase_many(request: Request, services: ServicesDep) -> BulkReply:
    """Erase many requests.

    Erases the requests that match, in any state. While the reply has `has_more`, call again with
    its `cursor`.
    """
    return await _run(request, services, "erase", await read_model(request, BulkBody))


async def _run(request: Request, services: Services, action: Action, body: BulkBody) -> BulkReply:
    # A retry's changes may hold a prompt, which the audit list would keep after an erase.
    asked = body.model_dump(
        mode="json", exclude_defaults=True, exclude={"tenant", "cursor", "changes"}
    )
    if body.tenant:
        await admins.act_for(request, body.tenant, asked)
    admins.add_details(request, asked)
    body = with_listed_model(body, request.auth, services.settings)
    result = await BulkAction(services, request.auth.tenant, action, body, sender_of(request)).run()
    admins.add_details(request, {"count": result.count})
    return result
