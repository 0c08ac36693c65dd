"""The routes under /v1/requests."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel

from queue_service.api.auth.callers import Tenant
from queue_service.api.http import schemas
from queue_service.api.http.incoming import (
    IdempotencyKey,
    as_sent,
    family_of,
    read_body,
    read_query,
)
from queue_service.api.http.replies import COME_BACK, error_document, reply
from queue_service.api.reads.lookup import ErasedError, not_found
from queue_service.api.routes import bulk
from queue_service.api.services import Using
from queue_service.api.submit import Outcome
from queue_service.ledger.requests import statuses
from queue_service.protocol.envelope import RefusedError, parse_json, with_header_key
from queue_service.protocol.failures import QUEUE_FULL
from queue_service.protocol.limits import MAX_ARRAY_ITEMS, MAX_WAIT_SECONDS
from queue_service.protocol.status import Status

router = APIRouter(prefix="/v1/requests", tags=["requests"])
router.include_router(bulk.router)

_CHANGES = {"schema": {"type": "object"}, "example": {"max_tokens": 500}}


class Erasure(BaseModel):
    id: str
    object: Literal["request"] = "request"
    deleted: Literal[True] = True


@router.post("", status_code=202, response_model=Status | schemas.Outcomes)
async def submit(
    request: Request, services: Using, tenant: Tenant, idempotency_key: IdempotencyKey = None
) -> Response:
    """Submit a request, or an array of them. The reply comes once Kafka has them."""
    document, key = parse_json(await read_body(request)), as_sent(idempotency_key)
    family = family_of(request)
    if not isinstance(document, list):
        keyed = with_header_key(document, key)
        [outcome] = await services.submission.submit(tenant, [keyed], family=family)
        return _submitted(outcome)
    if len(document) > MAX_ARRAY_ITEMS:
        message = f"The array has {len(document)} requests, over the limit of {MAX_ARRAY_ITEMS}."
        raise RefusedError("too_many_requests_in_array", message, http_status=413)
    items = [with_header_key(x, key and b"%b[%d]" % (key, i)) for i, x in enumerate(document)]
    outcomes = await services.submission.submit(tenant, items, family=family, in_array=True)
    data = [error_document(o) if isinstance(o, RefusedError) else o for o in outcomes]
    is_full = any(isinstance(o, RefusedError) and o.code == QUEUE_FULL for o in outcomes)
    return reply({"data": data}, 202, COME_BACK if is_full else None)


@router.get("/{request_id}", response_model=Status)
async def get_status(
    request_id: str, query: Annotated[schemas.StatusQuery, Query()], services: Using, tenant: Tenant
) -> Response:
    """The status of a request. With `wait`, the reply is held until it ends."""
    status = await services.lookup.status(tenant, request_id, min(query.wait, MAX_WAIT_SECONDS))
    await services.lookup.add_places([status])
    return reply(status)


@router.get(
    "", response_model=schemas.Page, openapi_extra={"parameters": schemas.ListQuery.parameters()}
)
async def list_requests(request: Request, services: Using, tenant: Tenant) -> Response:
    """The requests in the ledger that match, newest first.

    A page may be short or empty and still have more: go on `after` its `last_id`.
    """
    query = read_query(request, schemas.ListQuery, repeatable="status")
    try:
        found = await statuses.listing(
            services.database, tenant, query, limit=query.limit, after=query.after
        )
    except statuses.UnknownPlaceError as error:
        raise not_found(str(error)) from None
    await services.lookup.add_places(found.data)
    first = found.data[0]["id"] if found.data else None
    ends = {"first_id": first, "last_id": found.last_id, "has_more": found.has_more}
    return reply({"object": "list", "data": found.data} | ends)


@router.get("/{request_id}/envelope", response_model=dict[str, Any])
async def get_envelope(request_id: str, services: Using, tenant: Tenant) -> Response:
    """What was asked, in the nested spelling. One that failed on arrival has no `body`."""
    if (await services.lookup.brief_status(tenant, request_id))["status"] == "pending":
        message = f"{request_id} is not in the ledger yet. Ask again once it is queued."
        raise RefusedError("request_pending", message, http_status=409)
    if (envelope := await statuses.envelope(services.database, tenant, request_id)) is None:
        raise ErasedError(request_id)
    return reply(envelope)


@router.post("/{request_id}/cancel", response_model=Status)
async def cancel(request_id: str, services: Using, tenant: Tenant) -> Response:
    """Cancel a request. One that has ended stays as it is; a pending one ends on arrival."""
    return reply(await services.actions.cancel(tenant, request_id))


@router.post(
    "/{request_id}/retry",
    status_code=202,
    response_model=Status,
    openapi_extra={"requestBody": {"content": {"application/json": _CHANGES}}},
)
async def retry(
    request_id: str,
    request: Request,
    services: Using,
    tenant: Tenant,
    idempotency_key: IdempotencyKey = None,
) -> Response:
    """Make a new request from one that has ended. Fields in the body replace the original's."""
    body = await read_body(request)
    changes = with_header_key(parse_json(body) if body.strip() else {}, as_sent(idempotency_key))
    return _submitted(await services.actions.retry(tenant, request_id, changes, family_of(request)))


@router.post("/{request_id}/redeliver", status_code=202, response_model=Status)
async def redeliver(request_id: str, services: Using, tenant: Tenant) -> Response:
    """Send the webhook of an ended request again, at once and with a fresh time for retries."""
    return reply(await services.actions.redeliver(tenant, request_id), 202)


@router.delete("/{request_id}", response_model=Erasure)
async def erase(request_id: str, services: Using, tenant: Tenant) -> Response:
    """Remove a request in any state from the ledger, with its answer and its owed deliveries."""
    await services.actions.erase(tenant, request_id)
    return reply(Erasure(id=request_id).model_dump())


def _submitted(outcome: Outcome) -> Response:
    if isinstance(outcome, RefusedError):
        raise outcome
    return reply(outcome, 202, {"Location": f"{router.prefix}/{outcome['id']}"})
