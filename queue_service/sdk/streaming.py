"""Read a request's events, reconnecting as often as needed."""

import asyncio
import json
import math
import time
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, closing
from dataclasses import dataclass
from typing import Literal

import httpx
from httpx_sse import EventSource, ServerSentEvent

from queue_service.base.backoff import backoff
from queue_service.protocol.status import Status
from queue_service.protocol.transcript import DivergedError, Transcript
from queue_service.sdk import envelopes
from queue_service.sdk.calls import Call, CallResult, Operation, is_final, path_of
from queue_service.sdk.errors import (
    StreamResetError,
    UnavailableError,
    WaitTimeoutError,
)
from queue_service.sdk.operations import Operations, require_success

_SILENCE_SECONDS = 40
"""The service sends a keep-alive every 15 s, so a connection that is silent this long is dead."""


@dataclass(frozen=True, slots=True)
class Event:
    """One event of a request's stream.

    A `delta` has `text`. A `status` or `done` has `status`. After a `reset`, discard all text.
    """

    type: Literal["status", "delta", "reset", "done"]
    text: str = ""
    status: Status | None = None


class StreamState:
    """Tracks where a stream resumes and when to give up. It does no I/O."""

    def __init__(self, operations: Operations, request_id: str, timeout: float | None) -> None:
        self._operations = operations
        self._id = request_id
        self._timeout = timeout
        self._until = math.inf if timeout is None else time.monotonic() + timeout
        self._last_id = ""
        self._failures, self._first_failure = 0, math.inf

    def call(self) -> Call:
        left = max(self._until - time.monotonic(), 0)
        params = {"last_event_id": self._last_id} if self._last_id else {}
        params |= {} if left == math.inf else {"wait": f"{left:.3f}"}
        timeout = min(_SILENCE_SECONDS, left + 10)
        call = Call("GET", f"{path_of(self._id)}/events", params=params, timeout=timeout)
        return self._operations.with_tenant(call)

    def read(self, sent: ServerSentEvent) -> Event | None:
        self._failures, self._first_failure = 0, math.inf
        self._last_id = sent.id or self._last_id
        match sent.event:
            case "delta":
                return Event("delta", text=json.loads(sent.data)["text"])
            case "reset":
                return Event("reset")
            case "status":
                return Event("status", status=Status.model_validate_json(sent.data))
            case "done":
                return Event("done", status=Status.model_validate_json(sent.data))
        # After an `error`, the next connection is refused for the same cause.
        return None

    def delay_after(self, reply: CallResult) -> float:
        """Seconds to wait before reconnecting after a stream ended early. Raises if time is up."""
        operations, now = self._operations, time.monotonic()
        if isinstance(reply, httpx.Response) and not self.is_stream(reply):
            self._check_refusal(reply)
        self._failures, self._first_failure = self._failures + 1, min(self._first_failure, now)
        advice = f"Nothing is lost: read it again with client.get({self._id!r}).stream()."
        if now >= self._until:
            is_healthy = isinstance(reply, httpx.Response) and reply.is_success
            cause = "" if is_healthy else f" {operations.give_up(reply)}"
            raise WaitTimeoutError(
                f"The request did not end within {self._timeout} s.{cause} {advice}"
            )
        if self._timeout is None and now > self._first_failure + operations.retry_seconds(reply):
            if isinstance(reply, httpx.Response) and reply.is_success:
                reply = httpx.ReadError("its streams end at once")
            raise UnavailableError(f"{operations.give_up(reply)} {advice}")
        return min(backoff(self._failures, first=0.1, cap=4), self._until - now)

    def is_stream(self, reply: httpx.Response) -> bool:
        self._operations.has_answered = True
        return reply.is_success and "text/event-stream" in reply.headers.get("content-type", "")

    def _check_refusal(self, reply: httpx.Response) -> None:
        if is_final(reply):
            raise self._operations.refusal(reply)


def events_url(operations: Operations, request_id: str, expires_in: float | None) -> Operation[str]:
    body = envelopes.encode({} if expires_in is None else {"expires_in": expires_in})
    document = yield from operations.call(Call("POST", f"{path_of(request_id)}/token", body))
    return str(document["events_url"])


def events(http: httpx.Client, state: StreamState) -> Generator[Event, None, None]:
    while True:
        reply: CallResult
        try:
            reply = http.send(state.call().to_request(http), stream=True)
            with closing(reply):
                if not state.is_stream(reply):
                    reply.read()
                else:
                    for event in filter(None, map(state.read, EventSource(reply).iter_sse())):
                        yield event
                        if event.type == "done":
                            return
        except httpx.RequestError as error:
            reply = error
        time.sleep(state.delay_after(reply))


async def async_events(http: httpx.AsyncClient, state: StreamState) -> AsyncGenerator[Event]:
    while True:
        reply: CallResult
        try:
            reply = await http.send(state.call().to_request(http), stream=True)
            async with aclosing(reply), aclosing(EventSource(reply).aiter_sse()) as frames:
                if not state.is_stream(reply):
                    await reply.aread()
                else:
                    async for frame in frames:
                        if event := state.read(frame):
                            yield event
                            if event.type == "done":
                                return
        except httpx.RequestError as error:
            reply = error
        await asyncio.sleep(state.delay_after(reply))


def new_text(transcript: Transcript, event: Event, request_id: str) -> str:
    """The text that an event adds. Raises if the request failed or its answer has changed."""
    try:
        if event.type == "delta":
            return transcript.add(event.text)
        if event.type == "reset":
            transcript.reset()
        elif event.type == "done" and event.status:
            require_success(event.status)
            transcript.finish()
    except DivergedError:
        raise StreamResetError(
            f"Request {request_id} started its answer over, and the new one differs from the text "
            "so far. Discard that text, and call stream() again or result()."
        ) from None
    return ""
