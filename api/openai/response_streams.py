"""Stream a response's events: live text from the ledger, and everything else from the result."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import AsyncExitStack, aclosing

from fastapi import Response

from queue_service.api.http import sse
from queue_service.api.http.replies import OUTAGES, error_document, outage_refusal
from queue_service.api.openai import response_lookup, sync_calls
from queue_service.api.openai.sync_calls import SyncCall
from queue_service.api.streaming.streams import (
    Delta,
    Done,
    Reset,
    StatusChange,
    StreamEvent,
    new_text,
)
from queue_service.base import memory, strict_json
from queue_service.protocol.body_fields import Object
from queue_service.protocol.envelope import RefusedError
from queue_service.protocol.responses import from_chat, naming
from queue_service.protocol.responses.events import ResponseEvents
from queue_service.protocol.transcript import DivergedError, Transcript


class ResponseStream:
    """One client's stream of a response.

    `body` is empty while the request is on Kafka. `after` is the last sequence number that the
    client has received.
    """

    def __init__(self, call: SyncCall, body: Object, *, after: int = -1, is_first: bool) -> None:
        self._call = call
        self._body = body and _without_input(body)
        self._after = after
        self._is_first = is_first
        """Whether this replies to the create call, so that the client has had no text yet."""
        self._is_background = not body or bool(body.get("background"))
        self._events = ResponseEvents(call.request_id)
        self._transcript = Transcript()
        self._status = call.status
        self._is_text_verified = is_first
        self._has_ended = False

    def reply(self) -> Response:
        reply = sse.EventStream(self._frames())
        reply.headers.update(self._call.headers)
        return reply

    async def _frames(self) -> AsyncGenerator[bytes]:
        call = self._call
        try:
            # Sent at once, so that the client has the id whatever happens next.
            created = self._events.of_creation(self._response, is_background=self._is_background)
            yield self._framed(created) or sse.KEEP_ALIVE
            async with aclosing(self._rest()) as frames:
                async for frame in frames:
                    call.check_api_key()
                    yield frame
        except RefusedError as refusal:
            yield sse.frame("error", error_document(refusal))
        except OUTAGES as outage:
            yield sse.frame("error", error_document(outage_refusal(outage)))
        finally:
            if not (self._has_ended or self._is_background or call.has_key):
                await call.services.abandoned.cancel(call.tenant, call.request_id)

    async def _rest(self) -> AsyncGenerator[bytes]:
        async with AsyncExitStack() as stack:
            async for event in await self._call.follow(stack):
                await self._apply(event)
                yield self._framed(self._events_for(event)) or sse.KEEP_ALIVE
                # Yield to the loop, which a long stored text would block while it is split up.
                await asyncio.sleep(0)
        if not self._has_ended:
            raise sync_calls.interruption(self._call.services, self._call.request_id)

    async def _apply(self, event: StreamEvent) -> None:
        # Confirm this late, or a call with an idempotency key would get nothing while intake is
        # down.
        if isinstance(event, Delta):
            await self._call.confirm()
        elif isinstance(event, StatusChange | Done) and event.status["status"] != "pending":
            await self._call.confirm()
            self._status, self._has_ended = event.status, isinstance(event, Done)
            if not self._body:
                await self._reload()
        # Only the final result can differ from what an earlier stream sent, and it is marked if it
        # does. So check once, before the first text. Later text either continues that text or comes
        # after a reset.
        if isinstance(event, Reset):
            self._is_text_verified = self._is_first
        elif isinstance(event, Delta | Done) and not self._is_text_verified:
            await self._reload()
            self._is_text_verified = True

    async def _reload(self) -> None:
        call, response_id = self._call, naming.response_id(self._call.request_id)
        found = await response_lookup.find(call.services, call.tenant, response_id)
        check_streamable(found)
        self._body = _without_input(found.body)
        if self._status["status"] == "pending":
            self._status = found.status

    def _events_for(self, event: StreamEvent) -> Iterator[Object]:
        if isinstance(event, Delta) or self._status["attempts"]:
            yield from self._events.of_start(self._response)
        try:
            text = new_text(self._transcript, event)
        except DivergedError:
            raise _started_over(is_background=self._is_background) from None
        yield from self._events.of_text(text)
        if isinstance(event, Done):
            yield from self._events.of_end(self._response)

    @property
    def _response(self) -> Object:
        return from_chat.from_status(self._status, self._body)

    def _framed(self, events: Iterable[Object]) -> bytes:
        wanted = (event for event in events if event["sequence_number"] > self._after)
        return b"".join(sse.frame(event["type"], event) for event in wanted)


def check_streamable(found: response_lookup.StoredResponse) -> None:
    """Refuse to stream a response again if it is not a background one, or if it started over."""
    if found.body and not found.body.get("background"):
        message = "stream: only a response made with `background: true` can be streamed later."
        raise RefusedError("invalid_request", message, param="stream")
    if found.response.get(from_chat.STARTED_OVER):
        raise _started_over(is_background=True)


def _without_input(body: Object) -> Object:
    """Drop the input, which may be megabytes, since the stream may stay open for hours."""
    rest = body | {"input": None}
    memory.release("envelope", keep=len(strict_json.dumps(rest)))
    return rest


def _started_over(*, is_background: bool) -> RefusedError:
    remedy = "retrieve the response without `stream`" if is_background else "call again"
    message = (
        "The answer was started over after an error, so it may not continue the text so far. "
        f"Discard that text, and {remedy}."
    )
    return RefusedError("stream_reset", message, http_status=409)
