"""OpenAI's format for a streamed answer."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from queue_service.api.http import sse
from queue_service.api.http.replies import error_document
from queue_service.api.openai.sync_calls import SyncCall
from queue_service.protocol.bodies import CHAT
from queue_service.protocol.body_fields import Object
from queue_service.protocol.envelope import RefusedError

_KNOWN_AT_THE_END = ("system_fingerprint", "service_tier")
_OUTPUT = ("index", "message", "text", "logprobs")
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

    def encoder(self, call: SyncCall) -> "ChunkFrames":
        return ChunkFrames(Chunks(call.url, call.status, include_usage=self.include_usage))

    def error_frame(self, refusal: RefusedError) -> bytes:
        return sse.unnamed_frame(error_document(refusal))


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


@dataclass(frozen=True, slots=True)
class ChunkFrames:
    """Puts each chunk in a frame."""

    chunks: Chunks

    def of_text(self, text: str) -> bytes:
        return b"".join(map(sse.unnamed_frame, self.chunks.of_text(text)))

    def of_end(self, response: Object) -> Iterator[bytes]:
        yield from map(sse.unnamed_frame, self.chunks.of_end(response))
        yield _DONE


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
