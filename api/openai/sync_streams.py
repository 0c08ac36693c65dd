"""Stream a synchronous call: live text from the ledger, and the rest from the final response."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import AsyncExitStack, aclosing
from typing import Protocol

from fastapi import Response

from queue_service.api.http import sse
from queue_service.api.http.connections import cancel_on_disconnect
from queue_service.api.openai import sync_calls
from queue_service.api.openai.sync_calls import SyncCall, response_of
from queue_service.api.streaming.streams import Done, StreamEvent, new_text
from queue_service.protocol.body_fields import Object
from queue_service.protocol.envelope import RefusedError
from queue_service.protocol.transcript import DivergedError, Transcript

KEEP_ALIVE_SECONDS = 5
"""Also how long the headers wait for the first chunk, so an early error gets its HTTP status."""


class Encoder(Protocol):
    """Builds the frames of one answer."""

    def of_text(self, text: str) -> bytes: ...

    def of_end(self, response: Object) -> Iterator[bytes]:
        """The frames for everything that `of_text` has not sent."""


class StreamFormat(Protocol):
    """How an API streams an answer."""

    @property
    def is_live(self) -> bool:
        """Whether text is sent as it is generated."""

    def encoder(self, call: SyncCall) -> Encoder: ...

    def error_frame(self, refusal: RefusedError) -> bytes: ...


async def stream(call: SyncCall, streaming: StreamFormat) -> Response:
    """Start the stream. An error before the first frame is raised, to become an HTTP error."""
    frames = sse.with_keep_alive(_frames(call, streaming), KEEP_ALIVE_SECONDS)
    first = await cancel_on_disconnect(call.request.receive, anext(frames))
    reply = sse.EventStream(_after_headers(call, streaming, first, frames))
    reply.headers.update(call.headers)
    return reply


async def _after_headers(
    call: SyncCall, streaming: StreamFormat, frame: bytes, frames: AsyncGenerator[bytes]
) -> AsyncGenerator[bytes]:
    try:
        async with aclosing(frames):
            while frame:
                call.check_api_key()
                yield frame
                frame = await anext(frames, b"")
    except RefusedError as refusal:
        yield streaming.error_frame(refusal)


async def _frames(call: SyncCall, streaming: StreamFormat) -> AsyncGenerator[bytes]:
    must_cancel, transcript = not call.has_key, Transcript()
    try:
        await call.confirm()
        encoder = streaming.encoder(call)
        async with AsyncExitStack() as stack:
            async for event in await call.follow(stack):
                if isinstance(event, Done):
                    must_cancel, response = False, response_of(event.status)
                    _new_text(transcript, event)
                    for frame in encoder.of_end(response):
                        yield frame
                    return
                if streaming.is_live and (text := _new_text(transcript, event)):
                    yield encoder.of_text(text)
        raise sync_calls.interruption(call.services, call.request_id)
    finally:
        if must_cancel:
            await call.services.abandoned.cancel(call.tenant, call.request_id)


def _new_text(transcript: Transcript, event: StreamEvent) -> str:
    try:
        return new_text(transcript, event)
    except DivergedError:
        message = (
            "The answer was started over after an error, and the new one differs from the text so "
            "far. Discard that text, and call again."
        )
        raise RefusedError("stream_reset", message, http_status=503) from None
