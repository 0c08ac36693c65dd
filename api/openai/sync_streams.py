"""Stream a synchronous call: live text from the ledger, and the rest from the final response."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from fastapi import Response

from queue_service.api.http import sse
from queue_service.api.http.connections import cancel_on_disconnect
from queue_service.api.http.replies import error_document
from queue_service.api.openai import sync_calls
from queue_service.api.openai.sync_calls import SyncCall, response_of
from queue_service.api.streaming.streams import Done, StreamEvent, new_text
from queue_service.protocol.bodies import CHAT
from queue_service.protocol.body_fields import Object
from queue_service.protocol.envelope import RefusedError
from queue_service.protocol.transcript import DivergedError, Transcript

_KNOWN_AT_THE_END = ("system_fingerprint", "service_tier")
_OUTPUT = ("index", "message", "text", "logprobs")


KEEP_ALIVE_SECONDS = 5
"""Also how long the headers wait for the first chunk, so an early error gets its HTTP status."""

_DONE = b"data: [DONE]\n\n"


@dataclass(frozen=True, slots=True)
class StreamOptions:
    """How the caller wants the answer streamed."""

    include_usage: bool
    is_live: bool
    """False with logprobs, which must accompany their text, or with `echo`, whose timing varies."""

    @classmethod
    def from_body(cls, body: dict[str, Any]) -> Self | None:
        """None unless the body asks to stream.

        Wrong types are refused when the body is validated.
        """
        if body.get("stream") is not True:
            return None
        options = body.get("stream_options")
        include_usage = options.get("include_usage") if isinstance(options, dict) else None
        if not isinstance(include_usage, bool | None):
            param = "stream_options.include_usage"
            raise RefusedError("invalid_request", f"{param}: must be true or false.", param=param)
        # In a completion, `logprobs: 0` asks for the logprobs of the chosen tokens.
        has_logprobs = body.get("logprobs") is not None and body["logprobs"] is not False
        return cls(bool(include_usage), is_live=not (has_logprobs or body.get("echo")))


async def stream(call: SyncCall, streaming: StreamOptions) -> Response:
    """Start the stream. An error before the first frame is raised, to become an HTTP error."""
    frames = sse.with_keep_alive(_frames(call, streaming), KEEP_ALIVE_SECONDS)
    first = await cancel_on_disconnect(call.request.receive, anext(frames))
    reply = sse.EventStream(_after_headers(call, first, frames))
    reply.headers.update(call.headers)
    return reply


async def _after_headers(
    call: SyncCall, frame: bytes, frames: AsyncGenerator[bytes]
) -> AsyncGenerator[bytes]:
    try:
        async with aclosing(frames):
            while frame:
                call.check_api_key()
                yield frame
                frame = await anext(frames, b"")
    except RefusedError as refusal:
        yield sse.unnamed_frame(error_document(refusal))


async def _frames(call: SyncCall, streaming: StreamOptions) -> AsyncGenerator[bytes]:
    must_cancel, transcript = not call.has_key, Transcript()
    try:
        await call.confirm()
        chunks = Chunks(call.url, call.status, include_usage=streaming.include_usage)
        async with AsyncExitStack() as stack:
            async for event in await call.follow(stack):
                if isinstance(event, Done):
                    must_cancel, response = False, response_of(event.status)
                    _new_text(transcript, event)
                    for chunk in chunks.of_end(response):
                        yield sse.unnamed_frame(chunk)
                    yield _DONE
                    return
                if streaming.is_live and (text := _new_text(transcript, event)):
                    yield b"".join(map(sse.unnamed_frame, chunks.of_text(text)))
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


def identity(url: str, status: Object) -> Object:
    """A completion's `id`, `created` and `model`.

    They come from the request, because a stream must send them before any attempt has started.
    """
    prefix = "chatcmpl" if url == CHAT else "cmpl"
    created = int(datetime.fromisoformat(status["created_at"]).timestamp())
    return {"id": f"{prefix}-{status['id']}", "created": created, "model": status["model"]}


class Chunks:
    """Builds OpenAI's stream chunks for a chat or a text completion."""

    def __init__(self, url: str, status: Object, *, include_usage: bool) -> None:
        self._is_chat = url == CHAT
        self._include_usage = include_usage
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        self._head = identity(url, status) | {"object": kind}
        self._head |= {"usage": None} if include_usage else {}
        self._has_text = False

    def of_text(self, text: str) -> Iterator[Object]:
        """Chunks for more text of the first choice."""
        if self._is_chat and not self._has_text:
            yield self._chunk(0, {"delta": {"role": "assistant", "content": ""}})
        self._has_text = True
        yield self._chunk(0, {"delta": {"content": text}} if self._is_chat else {"text": text})

    def of_end(self, response: Object) -> Iterator[Object]:
        """Chunks for everything that `of_text` has not sent, one choice at a time."""
        self._head |= {key: response[key] for key in _KNOWN_AT_THE_END if response.get(key)}
        parts = _message_parts if self._is_chat else _text_parts
        nothing: Object = {"delta": {}} if self._is_chat else {"text": ""}
        for position, choice in enumerate(response.get("choices") or ()):
            index, has_text = choice.get("index", position), self._has_text and position == 0
            for part in parts(choice, has_text=has_text):
                yield self._chunk(index, part)
            closing = {key: value for key, value in choice.items() if key not in _OUTPUT}
            yield self._chunk(index, closing | nothing)
        if self._include_usage:
            yield self._head | {"choices": [], "usage": response.get("usage")}

    def _chunk(self, index: int, part: Object) -> Object:
        choice = {"index": index, "logprobs": None, "finish_reason": None} | part
        return self._head | {"choices": [choice]}


def _text_parts(choice: Object, *, has_text: bool) -> Iterator[Object]:
    text, logprobs = "" if has_text else choice.get("text") or "", choice.get("logprobs")
    if text or logprobs:
        yield {"text": text, "logprobs": logprobs}


def _message_parts(choice: Object, *, has_text: bool) -> Iterator[Object]:
    message = choice.get("message") or {}
    content, calls = message.get("content"), message.get("tool_calls") or ()
    if not has_text:
        yield {"delta": {"role": "assistant", "content": None if content is None else ""}}
    others = {
        key: value
        for key, value in message.items()
        if key not in ("role", "content", "tool_calls") and value is not None
    }
    if others:
        yield {"delta": others}
    delta = {"content": content} if content and not has_text else {}
    if delta or choice.get("logprobs"):
        yield {"delta": delta, "logprobs": choice.get("logprobs")}
    for index, call in enumerate(calls):
        yield {"delta": {"tool_calls": [call | {"index": index}]}}
