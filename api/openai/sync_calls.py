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

from queue_service.api.auth import callers
from queue_service.api.http.incoming import family_of
from queue_service.api.http.replies import OUTAGES, refusal_reply
from queue_service.api.openai import waiting
from queue_service.api.services import Services
from queue_service.api.streaming.following import Event
from queue_service.base import wording
from queue_service.base.backoff import backoff
from queue_service.ledger.requests import statuses
from queue_service.protocol import bodies, failures
from queue_service.protocol.body_fields import Object
from queue_service.protocol.envelope import Options, RefusedError, with_header_key

_UNANSWERED = {"cancelled": 409, "expired": 408}
_FIRST_LOOK_SECONDS, _LONGEST_LOOK_SECONDS = 0.01, 1


@dataclass(slots=True, kw_only=True)
class Call:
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
        if keyring is not None and keyring.held(callers.key_hash(self.request)) is None:
            raise callers.unknown_key()

    def refused(self, refusal: RefusedError) -> Response:
        error = refusal_reply(refusal)
        error.headers.update(self.headers)
        return error

    async def final_status(self) -> Object:
        status = await waiting.wait_for_end(
            self.services,
            self.request,
            self.tenant,
            self.request_id,
            cancel_if_left=not self.has_key,
        )
        await self.confirm()
        self.check_api_key()
        return status

    async def follow(self, stack: AsyncExitStack) -> AsyncIterator[Event]:
        """Open the request's events, retrying through an outage.

        Once open, they survive outages.
        """
        follow = self.services.following.follow
        while True:
            with suppress(*OUTAGES):
                events = follow(
                    self.tenant, self.request_id, seconds=self.seconds_left, copies_answer=True
                )
                return await stack.enter_async_context(events)
            await self._rest(waiting.OUTAGE_REST_SECONDS)

    async def _rest(self, seconds: float) -> None:
        """Sleep before a retry. Raises if the deadline has passed or the process is stopping."""
        if self.services.waiters.dismissed or self.seconds_left <= 0:
            raise waiting.cut_short(self.services, self.request_id)
        await asyncio.sleep(seconds)

    async def confirm(self) -> None:
        """Wait until the ledger shows that the idempotency key belongs to this call's body.

        Otherwise the caller could get the answer to another body.
        """
        looks = 0
        while self.unconfirmed is not None:
            looks += 1
            with suppress(*OUTAGES):
                found = await statuses.brief(self.services.database, self.tenant, [self.request_id])
                if first := found.get(self.request_id):
                    if first.status is not None and first.fingerprint != self.unconfirmed:
                        raise _conflict(self.request_id)
                    self.status, self.unconfirmed = first.status or self.status, None
                    return
            await self._rest(backoff(looks, _FIRST_LOOK_SECONDS, _LONGEST_LOOK_SECONDS))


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


async def submit(services: Services, request: Request, tenant: str, envelope: Object) -> Call:
    try:
        status = await waiting.submit_one(services, tenant, envelope, family_of(request))
    except RefusedError as refusal:
        raise _as_written(refusal) from None
    has_key, unconfirmed = envelope.get("idempotency_key") is not None, None
    if has_key and status["status"] == "pending":
        [checked] = await services.submission.check(tenant, [envelope])
        unconfirmed = None if isinstance(checked, RefusedError) else checked.fingerprint
    return Call(
        services=services,
        request=request,
        tenant=tenant,
        url=envelope["url"],
        status=status,
        has_key=has_key,
        unconfirmed=unconfirmed,
        until=time.monotonic() + waiting.MAX_CALL_SECONDS,
    )


def response_of(status: Object) -> Object:
    """Return an ended request's answer, or raise `RefusedError` with why it has none."""
    if status["status"] == "succeeded":
        response: Object = status["response"]
        return response
    code, message = status["error"]["code"], status["error"]["message"]
    http_status = _UNANSWERED.get(status["status"]) or failures.http_status(code)
    raise RefusedError(code, message, http_status=http_status)


def _as_written(refusal: RefusedError) -> RefusedError:
    """Remove the `body.` prefix from an error's path, since the caller sent no envelope."""
    message = re.sub(r"^body(\.|: )", "", str(refusal))
    param = re.sub(r"^body(\.|$)", "", refusal.param or "") or None
    return RefusedError(refusal.code, message, param=param, http_status=refusal.http_status)


def _conflict(request_id: str) -> RefusedError:
    message = f"This idempotency key belongs to {request_id}, which has another body."
    return RefusedError("idempotency_conflict", message, param="idempotency_key", http_status=409)
