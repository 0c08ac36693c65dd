"""Anthropic's format for a streamed message."""

from collections.abc import Iterator
from dataclasses import dataclass

import orjson

from queue_service.api.anthropic import from_chat
from queue_service.api.anthropic.errors import error_response
from queue_service.api.http import sse
from queue_service.api.openai.sync_calls import SyncCall
from queue_service.protocol.body_fields import Object
from queue_service.protocol.envelope import RefusedError


@dataclass(frozen=True, slots=True)
class MessageStream:
    """How a message is streamed."""

    with_thinking: bool

    @property
    def is_live(self) -> bool:
        """Thinking must come before the text, and is known only at the end."""
        return not self.with_thinking

    def encoder(self, call: SyncCall) -> "MessageEvents":
        start = from_chat.empty_message(call.request_id, call.status["model"])
        return MessageEvents(start, with_thinking=self.with_thinking)

    def error_frame(self, refusal: RefusedError) -> bytes:
        return sse.frame("error", error_response(refusal.http_status, refusal.code, str(refusal)))


class MessageEvents:
    """Builds the events of one message."""

    def __init__(self, start: Object, *, with_thinking: bool) -> None:
        self._start = _event("message_start", message=start)
        self._with_thinking = with_thinking
        self._has_text = False

    def of_text(self, text: str) -> bytes:
        block = {"type": "text", "text": text}
        opening = b"" if self._has_text else self._start + _block_start(0, block)
        self._has_text = True
        return opening + _block_delta(0, block)

    def of_end(self, response: Object) -> Iterator[bytes]:
        outcome = from_chat.outcome(response, with_thinking=self._with_thinking)
        blocks, usage = outcome.pop("content"), outcome.pop("usage")
        yield _block_stop(0) if self._has_text else self._start
        for index in range(1 if self._has_text else 0, len(blocks)):
            block = blocks[index]
            yield _block_start(index, block) + _block_delta(index, block) + _block_stop(index)
        yield _event("message_delta", delta=outcome, usage=usage) + _event("message_stop")


def _block_start(index: int, block: Object) -> bytes:
    empty: Object = {"input": {}} if block["type"] == "tool_use" else {block["type"]: ""}
    return _event("content_block_start", index=index, content_block=block | empty)


def _block_delta(index: int, block: Object) -> bytes:
    if (kind := block["type"]) == "tool_use":
        delta = {"type": "input_json_delta", "partial_json": orjson.dumps(block["input"]).decode()}
    else:
        delta = {"type": f"{kind}_delta", kind: block[kind]}
    return _event("content_block_delta", index=index, delta=delta)


def _block_stop(index: int) -> bytes:
    return _event("content_block_stop", index=index)


def _event(kind: str, **fields: object) -> bytes:
    return sse.frame(kind, {"type": kind, **fields})
