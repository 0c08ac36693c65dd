"""Find the request behind a response id, and resolve `previous_response_id`."""

import asyncio
import time
from dataclasses import dataclass

from queue_service.api.services import Services
from queue_service.base import strict_json, wording
from queue_service.ledger.requests import cancellation, statuses
from queue_service.protocol import bodies
from queue_service.protocol.body_fields import Object
from queue_service.protocol.envelope import RefusedError, check_fields, check_size
from queue_service.protocol.responses import from_chat, input_items, naming, to_chat
from queue_service.protocol.responses.body import ResponseBody

ADMISSION_SECONDS = 2
"""How long a call waits for a request that is still on Kafka."""

_PREVIOUS = "previous_response_id"
_POLL_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class StoredResponse:
    """A response's request: its status and the body that was submitted."""

    status: Object
    body: Object
    """Empty while the request is on Kafka."""

    @property
    def response(self) -> Object:
        return from_chat.from_status(self.status, self.body)


async def find(
    services: Services, tenant: str, response_id: str, *, if_unstored: bool = False
) -> StoredResponse:
    """Look a response up through the read barrier. A request for another endpoint is a 404."""
    if (request_id := naming.request_id(response_id)) is None:
        raise _not_found(response_id)
    try:
        status = await _once_admitted(services, tenant, request_id)
    except RefusedError:
        raise _not_found(response_id) from None
    if status["status"] == "pending":
        if await cancellation.is_cancelled(services.database, tenant, request_id):
            status = status | {"status": "cancelled"}
        return StoredResponse(status, {})
    asked = await statuses.envelope(services.database, tenant, request_id) or {}
    if asked.get("url") != bodies.RESPONSES or not (if_unstored or _is_stored(asked["body"])):
        raise _not_found(response_id)
    return StoredResponse(status, asked["body"])


async def with_earlier_turns(services: Services, tenant: str, body: Object) -> Object:
    """Copy the input and output of `previous_response_id` into the body.

    The new request is then self-contained, so the previous response may be deleted.
    """
    if (previous_id := body.get(_PREVIOUS)) is None:
        return body
    if not isinstance(previous_id, str):
        raise RefusedError("invalid_request", f"{_PREVIOUS}: must be a string.", param=_PREVIOUS)
    previous = await _answered(services, tenant, previous_id)
    own = {name: value for name, value in body.items() if name != _PREVIOUS}
    if problem := strict_json.find_problem(own):
        raise RefusedError("invalid_request", problem)
    # Validate the new input alone first, so that an error's path matches what was sent.
    if own.get("input") not in (None, []):
        check_fields(ResponseBody, {"input": own["input"]})
    new = to_chat.items_of(own) if own.get("input") else []
    answer = input_items.input_items(previous.status["id"], {"input": previous.response["output"]})
    turns = [*to_chat.items_of(previous.body), *answer, *new]
    whole = own | {"input": turns, "expanded_from": previous_id}
    check_size(len(strict_json.dumps(whole)))
    return whole


async def _once_admitted(services: Services, tenant: str, request_id: str) -> Object:
    """The status once intake has admitted the request, or `pending` after a short wait.

    The wait lets a client read back all of a response that it has just created.
    """
    until = time.monotonic() + ADMISSION_SECONDS
    while True:
        status = await services.lookup.status(tenant, request_id)
        if status["status"] != "pending" or time.monotonic() >= until:
            return status
        await asyncio.sleep(_POLL_SECONDS)


async def _answered(services: Services, tenant: str, response_id: str) -> StoredResponse:
    try:
        found = await find(services, tenant, response_id)
    except RefusedError as refusal:
        raise RefusedError("previous_response_not_found", str(refusal), param=_PREVIOUS) from None
    if found.status["status"] != "succeeded":
        state = naming.state(found.status)
        message = f"{_PREVIOUS}: {response_id} is {state}, so it has no output to continue from."
        raise RefusedError("invalid_request", message, param=_PREVIOUS)
    return found


def _is_stored(body: Object) -> bool:
    """A background response is always stored, because it can only be read later."""
    return body.get("store") is not False or bool(body.get("background"))


def _not_found(response_id: str) -> RefusedError:
    message = f"No response has the id {wording.quoted(response_id)}."
    return RefusedError("response_not_found", message, http_status=404)
