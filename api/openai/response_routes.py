"""OpenAI's Responses API. A response is a request whose id has the prefix `resp_`."""

import math
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from queue_service.api.auth.callers import Tenant
from queue_service.api.http import sse
from queue_service.api.http.incoming import IdempotencyKey, header_bytes, openapi_body, read_body
from queue_service.api.http.replies import reply
from queue_service.api.openai import response_schemas, sync_calls
from queue_service.api.openai.response_lookup import find, with_earlier_turns
from queue_service.api.openai.response_schemas import DeletedResponse, ResponseObject
from queue_service.api.openai.response_streams import ResponseStream, check_streamable
from queue_service.api.openai.sync_calls import SyncCall
from queue_service.api.services import Services, ServicesDep
from queue_service.base import memory, strict_json, wording
from queue_service.protocol.bodies import RESPONSES
from queue_service.protocol.body_fields import Object
from queue_service.protocol.envelope import RefusedError, parse_json
from queue_service.protocol.responses import from_chat, input_items

router = APIRouter(prefix=RESPONSES, tags=["responses"])

_MAY_STREAM: dict[str, Any] = {
    "response_model": ResponseObject,
    "responses": {200: {"content": {sse.EventStream.media_type: {}}}},
}


@router.post("", **_MAY_STREAM, openapi_extra=openapi_body(response_schemas.ResponseCall))
async def create_response(
    request: Request, services: ServicesDep, tenant: Tenant, idempotency_key: IdempotencyKey = None
) -> Response:
    """Create a response.

    Compatible with OpenAI's Responses API. The call waits until the request has run, unless
    `background` is true.
    """
    call, body = await _submit(request, services, tenant, header_bytes(idempotency_key))
    memory.release("body", keep=len(strict_json.dumps(body)))
    try:
        if body.get("stream"):
            return ResponseStream(call, body, is_first=True).reply()
        if body.get("background"):
            return reply(from_chat.from_status(call.status, body), 200, call.headers)
        del body  # Its instructions and tools may be megabytes too.
        memory.release("body")
        return reply(sync_calls.response_of(await call.final_status()), 200, call.headers)
    except RefusedError as refusal:
        return call.refused(refusal)


@router.get("/{response_id}", **_MAY_STREAM)
async def get_response(
    response_id: str,
    query: Annotated[response_schemas.RetrieveQuery, Query()],
    request: Request,
    services: ServicesDep,
    tenant: Tenant,
) -> Response:
    """Get a response.

    Returns its current state. With `stream`, it streams the events of a background response.
    """
    found = await find(services, tenant, response_id)
    if not query.stream:
        return reply(found.response)
    check_streamable(found)
    call = SyncCall(
        services=services,
        request=request,
        tenant=tenant,
        url=RESPONSES,
        status=found.status,
        has_key=False,
        unconfirmed=None,
        until=math.inf,
    )
    return ResponseStream(call, found.body, after=query.starting_after, is_first=False).reply()


@router.post("/{response_id}/cancel", response_model=ResponseObject)
async def cancel_response(response_id: str, services: ServicesDep, tenant: Tenant) -> Response:
    """Cancel a response.

    A response that has already ended is returned unchanged.
    """
    found = await find(services, tenant, response_id)
    status = await services.actions.cancel(tenant, found.status["id"])
    if status["status"] == "pending":
        # The cancel is recorded in the ledger, and takes effect when intake admits the request.
        status = status | {"status": "cancelled"}
    return reply(from_chat.from_status(status, found.body))


@router.delete("/{response_id}", response_model=DeletedResponse)
async def delete_response(response_id: str, services: ServicesDep, tenant: Tenant) -> Response:
    """Delete a response.

    Erases a response in any state, with its input and any deliveries not yet sent.
    """
    found = await find(services, tenant, response_id, if_unstored=True)
    await services.actions.erase(tenant, found.status["id"])
    return reply(DeletedResponse(id=response_id).model_dump())


@router.get("/{response_id}/input_items", response_model=response_schemas.InputItems)
async def list_input_items(
    response_id: str,
    query: Annotated[response_schemas.ItemsQuery, Query()],
    services: ServicesDep,
    tenant: Tenant,
) -> Response:
    """List a response's input items.

    The list includes the turns that came from `previous_response_id`.
    """
    found = await find(services, tenant, response_id)
    if not found.body:
        message = f"{response_id} is still on Kafka, so its input can't be read yet. Try again."
        raise RefusedError("unavailable", message, http_status=503)
    items = input_items.input_items(found.status["id"], found.body)
    rest = _after(items if query.order == "asc" else items[::-1], query.after)
    page = rest[: query.limit]
    ends = {
        "first_id": page[0]["id"] if page else None,
        "last_id": page[-1]["id"] if page else None,
    }
    return reply({"object": "list", "data": page, **ends, "has_more": len(rest) > len(page)})


async def _submit(
    request: Request, services: Services, tenant: str, key: bytes
) -> tuple[SyncCall, Object]:
    """Submit the request. Return the call and its body, less the input.

    The input may be megabytes, and the call may wait for an hour.
    """
    envelope = sync_calls.to_envelope(RESPONSES, parse_json(await read_body(request)), key)
    # On this route `metadata` is OpenAI's field, which is echoed. The request's metadata copies it.
    metadata = {"metadata": envelope.pop("metadata")} if "metadata" in envelope else {}
    body = await with_earlier_turns(services, tenant, envelope["body"] | metadata)
    call = await sync_calls.submit(services, request, tenant, envelope | {"body": body})
    if body.get("background"):
        call.until = math.inf
    memory.release("envelope")
    if "expanded_from" in body:
        memory.release("answer")
    return call, body | {"input": None}


def _after(items: list[Object], item_id: str | None) -> list[Object]:
    if item_id is None:
        return items
    for position, item in enumerate(items, 1):
        if item["id"] == item_id:
            return items[position:]
    message = f"after: {wording.quoted(item_id)} is not the id of an item of this response."
    raise RefusedError("invalid_request", message, param="after")
