"""A plain call with `stream`: live text from the ledger, and the rest from the final response."""

from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from typing import Any, Self

from fastapi import Response

from queue_service.api import sse
from queue_service.api.following import Done, Event
from queue_service.api.openai import waiting
from queue_service.api.openai.calls import Call, response_of
from queue_service.api.openai.chunks import Chunks
from queue_service.api.openai.transcripts import new_text
from queue_service.api.replies import error_document
from queue_service.envelope import RefusedError
from queue_service.sdk.errors import StreamResetError
from queue_service.sdk.streaming import Transcript

KEEP_ALIVE_SECONDS = 5
"""Also how long the headers wait for the first chunk, so that an early error has its status."""

_DONE = b"data: [DONE]\n\n"


@dataclass(frozen=True, slots=True)
class Streaming:
    include_usage: bool
    is_live: bool
    """Logprobs go with their text, and servers differ on when they send an echo."""

    @classmethod
    def asked_in(cls, body: dict[str, Any]) -> Self | None:
        """A `stream` or `stream_options` of the wrong type is refused with the rest of the body."""
        if body.get("stream") is not True:
            return None
        options = body.get("stream_options")
        include_usage = options.get("include_usage") if isinstance(options, dict) else None
        if not isinstance(include_usage, bool | None):
            param = "stream_options.include_usage"
            raise RefusedError("invalid_request", f"{param}: must be true or false.", param=param)
        # A completion's `logprobs: 0` asks for those of the chosen tokens.
        has_logprobs = body.get("logprobs") is not None and body["logprobs"] is not False
        return cls(bool(include_usage), is_live=not (has_logprobs or body.get("echo")))


async def stream(call: Call, streaming: Streaming) -> Response:
    """Raises what goes wrong before the first frame."""
    frames = sse.kept_alive(_frames(call, streaming), KEEP_ALIVE_SECONDS)
    first = await sse.unless_left(call.request.receive, anext(frames))
    reply = sse.EventStream(_after_headers(call, first, frames))
    reply.headers.update(call.headers)
    return reply


async def _after_headers(
    call: Call, frame: bytes, frames: AsyncGenerator[bytes]
) -> AsyncGenerator[bytes]:
    try:
        async with aclosing(frames):
            while frame:
                call.check_api_key()
                yield frame
                frame = await anext(frames, b"")
    except RefusedError as refusal:
        yield sse.unnamed_frame(error_document(refusal))


async def _frames(call: Call, streaming: Streaming) -> AsyncGenerator[bytes]:
    is_owed_a_cancel, transcript = not call.has_key, Transcript(call.request_id)
    try:
        await call.confirm()
        chunks = Chunks(call.url, call.status, include_usage=streaming.include_usage)
        async with AsyncExitStack() as stack:
            async for event in await call.follow(stack):
                if isinstance(event, Done):
                    is_owed_a_cancel, response = False, response_of(event.status)
                    _new_text(transcript, event)
                    for chunk in chunks.of_end(response):
                        yield sse.unnamed_frame(chunk)
                    yield _DONE
                    return
                if streaming.is_live and (text := _new_text(transcript, event)):
                    yield b"".join(map(sse.unnamed_frame, chunks.of_text(text)))
        raise waiting.cut_short(call.services, call.request_id)
    finally:
        if is_owed_a_cancel:
            await call.services.orphans.cancel(call.tenant, call.request_id)


def _new_text(transcript: Transcript, event: Event) -> str:
    try:
        return new_text(transcript, event)
    except StreamResetError:
        message = (
            "The answer was started over after a fault, and the new one differs from the text so "
            "far. Discard that text, and call again."
        )
        raise RefusedError("stream_reset", message, http_status=503) from None
