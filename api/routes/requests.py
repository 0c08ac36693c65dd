"""The routes that submit, read and act on single requests, under /v1/requests."""

import time
from contextlib import suppress
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel

from queue_service.api import admins
from queue_service.api.auth.callers import Tenant
from queue_service.api.http import schemas
from queue_service.api.http.incoming import (
    IdempotencyKey,
    header_bytes,
    openapi_body,
    read_body,
    read_model,
    read_query,
    sender_of,
)
from queue_service.api.http.replies import OUTAGES, RETRY_AFTER, error_document, reply
from queue_service.api.http.submit_options import SubmitOptions
from queue_service.api.reads.lookup import ErasedError, not_found
from queue_service.api.reads.models import with_listed_model
from queue_service.api.services import Services, ServicesDep
from queue_service.api.submit import Outcome, conflict
from queue_service.base import memory
from queue_service.ledger.requests import statuses
from queue_service.protocol import ids
from queue_service.protocol.envelope import RefusedError, parse_json, with_header_key
from queue_service.protocol.failures import WORTH_WAITING
from queue_service.protocol.limits import MAX_ARRAY_ITEMS, MAX_WAIT_SECONDS
from queue_service.protocol.status import END_STATES, Status

router = APIRouter(prefix="/v1/requests", tags=["requests"])

_CHANGES = {"schema": {"type": "object"}, "example": {"max_tokens": 500}}


class Erasure(BaseModel):
    """Confirms that a request was erased."""

    id: str
    object: Literal["request"] = "request"
    deleted: Literal[True] = True


@router.post(
    "",
    status_code=202,
    response_model=Status | schemas.Outcomes,
    responses={200: {"model": Status, "description": "The request ended within `wait`."}},
    openapi_extra={"parameters": SubmitOptions.parameters()},
)
async def submit(request: Request) -> Response:
    """Submit requests.

    Takes one request, or an array of up to 1,000. The reply comes once Kafka has stored them. For
    an array, it has a status or an error for each item. With `wait`, the reply to a single request
    is held until it ends, and is then 200 with the answer. Otherwise it is 202.
    """
    services: Services = request.app.state.services
    tenant, options = request.auth.tenant, SubmitOptions.of(request)
    document, key = parse_json(await read_body(request)), header_bytes(options.key)
    sender, wait = sender_of(request), options.wait
    if not isinstance(document, list):
        [outcome] = await services.submitter.submit(
            tenant,
            [with_header_key(document, key)],
            sender=sender,
            keys_are_new=options.key_is_new,
        )
        if not wait or isinstance(outcome, RefusedError):
            return _submitted(outcome)
        del document  # It may be megabytes, and the wait long.
        memory.release("body")
        status = await _await_end(services, tenant, outcome, min(wait, MAX_WAIT_SECONDS))
        return _submitted(status, 200 if status["status"] in END_STATES else 202)
    if wait:
        message = "`wait` is for a single request. For an array, wait for each request by its id."
        raise RefusedError("invalid_request", message, param="wait")
    if len(document) > MAX_ARRAY_ITEMS:
        message = f"The array has {len(document)} requests, over the limit of {MAX_ARRAY_ITEMS}."
        raise RefusedError("too_many_requests_in_array", message, http_status=413)
    items = [with_header_key(x, key and b"%b[%d]" % (key, i)) for i, x in enumerate(document)]
    job = options.job or services.unnamed_jobs.job_of(tenant, len(items), time.monotonic())
    outcomes = await services.submitter.submit(tenant, items, sender=sender, in_array=True, job=job)
    data = [error_document(o) if isinstance(o, RefusedError) else o for o in outcomes]
    is_worth_waiting = any(
        isinstance(o, RefusedError) and o.code in WORTH_WAITING for o in outcomes
    )
    return reply({"data": data}, 202, RETRY_AFTER if is_worth_waiting else None)


@router.post("/results", response_model=schemas.Results, openapi_extra=openapi_body(schemas.Ids))
async def get_results(request: Request, services: ServicesDep, tenant: Tenant) -> Response:
    """Get many results.

    Returns the statuses of those of the requests that have ended, without waiting. Others are left
    out, as are unknown ids. The reply stops after 16 MiB, so ask again for any that it lacks.
    """
    asked = dict.fromkeys(filter(ids.is_id, (await read_model(request, schemas.Ids)).ids))
    admins.add_details(request, {"ids": list(asked)})
    return reply({"data": await statuses.results(services.database, tenant, asked)})


@router.get("/{request_id}", response_model=Status)
async def get_status(
    request_id: str,
    query: Annotated[schemas.StatusQuery, Query()],
    services: ServicesDep,
    tenant: Tenant,
) -> Response:
    """Get a request's status.

    The status includes the answer once the request has succeeded. With `wait`, the call waits for
    the request to end.
    """
    status = await services.lookup.status(tenant, request_id, min(query.wait, MAX_WAIT_SECONDS))
    await services.lookup.add_positions([status])
    return reply(status)


@router.get(
    "", response_model=schemas.Page, openapi_extra={"parameters": schemas.ListQuery.parameters()}
)
async def list_requests(request: Request, services: ServicesDep, tenant: Tenant) -> Response:
    """List requests.

    Returns the matching requests in the ledger, newest first. A page may be short or empty and
    still have `has_more`: continue by passing its `last_id` as `after`.
    """
    query = read_query(request, schemas.ListQuery, repeatable="status")
    query = with_listed_model(query, request.auth, services.settings)
    try:
        found = await statuses.listing(
            services.database, tenant, query, limit=query.limit, after=query.after
        )
    except statuses.UnknownCursorError as error:
        raise not_found(str(error)) from None
    await services.lookup.add_positions(found.data)
    first = found.data[0]["id"] if found.data else None
    ends = {"first_id": first, "last_id": found.last_id, "has_more": found.has_more}
    return reply({"object": "list", "data": found.data} | ends)


@router.get("/{request_id}/envelope", response_model=dict[str, Any])
async def get_envelope(request_id: str, services: ServicesDep, tenant: Tenant) -> Response:
    """Get what was submitted.

    Returns the request in the nested form, with `url` and `body`. A request that failed on arrival
    has no `body`.
    """
    if (await services.lookup.brief_status(tenant, request_id))["status"] == "pending":
        message = f"{request_id} is not in the ledger yet. Ask again once it is queued."
        raise RefusedError("request_pending", message, http_status=409)
    if (envelope := await statuses.envelope(services.database, tenant, request_id)) is None:
        raise ErasedError(request_id)
    return reply(envelope)


@router.post("/{request_id}/cancel", response_model=Status)
async def cancel(request_id: str, services: ServicesDep, tenant: Tenant) -> Response:
    """Cancel a request.

    A request that has ended stays unchanged. A pending one is cancelled when it reaches the ledger.
    """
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
    services: ServicesDep,
    tenant: Tenant,
    idempotency_key: IdempotencyKey = None,
) -> Response:
    """Retry a request.

    Creates a new request from one that has ended. Fields in the body replace the original's, and a
    null removes one.
    """
    body = await read_body(request)
    changes = with_header_key(
        parse_json(body) if body.strip() else {}, header_bytes(idempotency_key)
    )
    return _submitted(await services.actions.retry(tenant, request_id, changes, sender_of(request)))


@router.post("/{request_id}/redeliver", status_code=202, response_model=Status)
async def redeliver(request_id: str, services: ServicesDep, tenant: Tenant) -> Response:
    """Send a request's webhook again.

    The request must have ended. The delivery is due at once, and its retry period starts over.
    """
    return reply(await services.actions.redeliver(tenant, request_id), 202)


@router.delete("/{request_id}", response_model=Erasure)
async def erase(request_id: str, services: ServicesDep, tenant: Tenant) -> Response:
    """Erase a request.

    Permanently removes a request in any state, with its answer and any deliveries not yet sent.
    """
    await services.actions.erase(tenant, request_id)
    return reply(Erasure(id=request_id).model_dump())


async def _await_end(
    services: Services, tenant: str, accepted: dict[str, Any], wait: float
) -> dict[str, Any]:
    """The status after the wait. The request is accepted, so an outage only ends the wait."""
    status = accepted
    if accepted["status"] not in END_STATES:
        with suppress(*OUTAGES):
            status = await services.lookup.after_submit(tenant, accepted["id"], wait) or accepted
    if status["fingerprint"] != accepted["fingerprint"]:
        raise conflict(status["id"])
    await services.lookup.add_positions([status])
    return status


def _submitted(outcome: Outcome, code: int = 202) -> Response:
    if isinstance(outcome, RefusedError):
        raise outcome
    return reply(outcome, code, {"Location": f"{router.prefix}/{outcome['id']}"})
