"""A synchronous call: an OpenAI body becomes one request, and the caller waits for its answer.

If the caller disconnects, the request is cancelled, unless it has an idempotency key.
"""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Any

from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from queue_service.api.auth import callers
from queue_service.api.http.connections import cancel_on_disconnect
from queue_service.api.http.incoming import sender_of
from queue_service.api.http.replies import OUTAGES, refusal_reply
from queue_service.api.services import Services
from queue_service.api.streaming.streams import StreamEvent
from queue_service.api.submit import conflict
from queue_service.base import wording
from queue_service.base.backoff import backoff
from queue_service.base.event_loop import wait_for
from queue_service.ledger.requests import statuses
from queue_service.protocol import bodies, failures
from queue_service.protocol.body_fields import Object
from queue_service.protocol.envelope import Options, RefusedError, with_header_key
from queue_service.protocol.status import END_STATES

MAX_CALL_SECONDS = 3600
"""The longest that a synchronous call waits."""
_OUTAGE_RETRY_SECONDS = 0.5

_RECHECK_SECONDS = 60


_UNANSWERED = {"cancelled": 409, "expired": 408}
_FIRST_POLL_SECONDS, _MAX_POLL_SECONDS = 0.01, 1


@dataclass(slots=True, kw_only=True)
class SyncCall:
    """An open HTTP call and the request that it waits for."""

    services: Services
    request: Request
    tenant: str
    url: str
    status: Object
    """The status at the time of submission."""
    has_key: bool
    """Whether it has an idempotency key. A repeat can then rejoin it, so it is never abandoned."""
    unconfirmed: bytes | None
    """This body's fingerprint, while another body with the same key may be ahead of it on Kafka."""
    until: float
    """The deadline, on the monotonic clock."""

    @property
    def request_id(self) -> str:
        return str(self.status["id"])

    @property
    def headers(self) -> dict[str, str]:
        return {"x-request-id": self.request_id}

    @property
    def seconds_left(self) -> float:
        return self.until - time.monotonic()

    def check_api_key(self) -> None:
        keyring = self.request.app.state.keyring
        if keyring is not None and keyring.cached(callers.key_hash(self.request)) is None:
            raise callers.unknown_key()

    def refused(self, refusal: RefusedError) -> Response:
        error = refusal_reply(refusal)
        error.headers.update(self.headers)
        return error

    async def final_status(self) -> Object:
        """Wait for the request to end, through any outage. The call's body must have been read.

        Raises `ClientDisconnect` if the caller disconnects, and `RefusedError` if the request is
        erased, the process stops or `MAX_CALL_SECONDS` pass.
        """
        waiting = _final_status(self.services, self.tenant, self.request_id)
        try:
            status = await cancel_on_disconnect(self.request.receive, waiting)
        except (ClientDisconnect, RefusedError):
            if not self.has_key:
                await self.services.abandoned.cancel(self.tenant, self.request_id)
            raise
        if self.unconfirmed is not None and self.unconfirmed.hex() != status["fingerprint"]:
            raise conflict(self.request_id)
        self.unconfirmed = None
        self.check_api_key()
        return status

    async def follow(self, stack: AsyncExitStack) -> AsyncIterator[StreamEvent]:
        """Open the request's events, retrying through an outage.

        Once open, they survive outages.
        """
        follow = self.services.streams.follow
        while True:
            with suppress(*OUTAGES):
                events = follow(
                    self.tenant, self.request_id, seconds=self.seconds_left, copies_answer=True
                )
                return await stack.enter_async_context(events)
            await self._sleep(_OUTAGE_RETRY_SECONDS)

    async def _sleep(self, seconds: float) -> None:
        """Sleep before a retry. Raises if the deadline has passed or the process is stopping."""
        if self.services.waiters.is_stopping or self.seconds_left <= 0:
            raise interruption(self.services, self.request_id)
        await asyncio.sleep(seconds)

    async def confirm(self) -> None:
        """Wait until the ledger shows that the idempotency key belongs to this call's body.

        Otherwise the caller could get the answer to another body.
        """
        polls = 0
        while self.unconfirmed is not None:
            polls += 1
            with suppress(*OUTAGES):
                found = await statuses.brief(self.services.database, self.tenant, [self.request_id])
                if first := found.get(self.request_id):
                    if first.status is not None and first.fingerprint != self.unconfirmed:
                        raise conflict(self.request_id)
                    self.status, self.unconfirmed = first.status or self.status, None
                    return
            await self._sleep(backoff(polls, _FIRST_POLL_SECONDS, _MAX_POLL_SECONDS))


def to_envelope(url: str, body: Any, header_key: bytes) -> Object:
    """Wrap an OpenAI body in an envelope.

    The queue's options arrive among the body's fields, where an SDK's `extra_body` puts them.
    """
    if not isinstance(body, dict):
        raise RefusedError("invalid_request", "The body must be a JSON object.")
    fields = Options.model_fields.keys() | bodies.BODIES[url].model_fields.keys()
    if (stray := next((name for name in body if name not in fields), None)) is not None:
        message = wording.unknown("field", stray, fields)
        raise RefusedError("invalid_request", message, param=wording.path([stray]))
    options = {name: body[name] for name in Options.model_fields if name in body}
    rest = {name: value for name, value in body.items() if name not in options}
    envelope: Object = with_header_key(options | {"url": url, "body": rest}, header_key)
    return envelope


async def submit(services: Services, request: Request, tenant: str, envelope: Object) -> SyncCall:
    """Submit one request, and return its call once Kafka has it. Raises `RefusedError`."""
    if services.waiters.is_stopping:
        raise _stopping()
    [status] = await services.submitter.submit(tenant, [envelope], sender=sender_of(request))
    if isinstance(status, RefusedError):
        raise _without_body_prefix(status)
    has_key, unconfirmed = envelope.get("idempotency_key") is not None, None
    if has_key and status["status"] == "pending":
        unconfirmed = bytes.fromhex(status["fingerprint"])
    return SyncCall(
        services=services,
        request=request,
        tenant=tenant,
        url=envelope["url"],
        status=status,
        has_key=has_key,
        unconfirmed=unconfirmed,
        until=time.monotonic() + MAX_CALL_SECONDS,
    )


def response_of(status: Object) -> Object:
    """Return an ended request's answer, or raise `RefusedError` with why it has none."""
    if status["status"] == "succeeded":
        response: Object = status["response"]
        return response
    code, message = status["error"]["code"], status["error"]["message"]
    http_status = _UNANSWERED.get(status["status"]) or failures.http_status(code)
    raise RefusedError(code, message, http_status=http_status)


def _without_body_prefix(refusal: RefusedError) -> RefusedError:
    """Remove the `body.` prefix from an error's path, since the caller sent no envelope."""
    message = re.sub(r"^body(\.|: )", "", str(refusal))
    param = re.sub(r"^body(\.|$)", "", refusal.param or "") or None
    return RefusedError(refusal.code, message, param=param, http_status=refusal.http_status)


def interruption(services: Services, request_id: str) -> RefusedError:
    """The error for a wait that ended before its request did."""
    if services.waiters.is_stopping:
        return _stopping()
    message = (
        f"{request_id} did not end in {MAX_CALL_SECONDS} seconds, the longest that a call waits. "
        "Submit such work to /v1/requests or /v1/batches."
    )
    return RefusedError("request_timeout", message, http_status=504)


def _stopping() -> RefusedError:
    return RefusedError("unavailable", "This API process is stopping. Try again.", http_status=503)


async def _final_status(services: Services, tenant: str, request_id: str) -> dict[str, Any]:
    until = time.monotonic() + MAX_CALL_SECONDS
    # The first read skips the barrier, which costs a call to Kafka and would say `pending`.
    status: dict[str, Any] | None
    read = services.lookup.in_ledger
    with services.waiters.watch(request_id) as ended:
        if services.waiters.is_new(tenant, request_id) and not services.waiters.is_stopping:
            await wait_for(ended, min(_RECHECK_SECONDS, MAX_CALL_SECONDS))
        while True:
            ended.clear()
            status, rest = None, _OUTAGE_RETRY_SECONDS
            with suppress(*OUTAGES):
                status, rest = await read(tenant, request_id), _RECHECK_SECONDS
            if status and status["status"] in END_STATES:
                return status
            if services.waiters.is_stopping or (left := until - time.monotonic()) <= 0:
                raise interruption(services, request_id)
            await wait_for(ended, min(rest, left))
            read = services.lookup.status
