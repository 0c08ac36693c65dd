"""A request's answer as the chunks of OpenAI's chat and completion streams."""

from collections.abc import Iterator
from datetime import datetime

from queue_service.bodies import CHAT
from queue_service.body_fields import Object

_KNOWN_AT_THE_END = ("system_fingerprint", "service_tier")
_OUTPUT = ("index", "message", "text", "logprobs")


def identity(url: str, status: Object) -> Object:
    """The request's and not an attempt's, since a stream must tell them before there is one."""
    prefix = "chatcmpl" if url == CHAT else "cmpl"
    created = int(datetime.fromisoformat(status["created_at"]).timestamp())
    return {"id": f"{prefix}-{status['id']}", "created": created, "model": status["model"]}


class Chunks:
    def __init__(self, url: str, status: Object, *, include_usage: bool) -> None:
        self._is_chat = url == CHAT
        self._include_usage = include_usage
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        self._head = identity(url, status) | {"object": kind}
        self._head |= {"usage": None} if include_usage else {}
        self._has_text = False

    def of_text(self, text: str) -> Iterator[Object]:
        """More of the first choice."""
        if self._is_chat and not self._has_text:
            yield self._chunk(0, {"delta": {"role": "assistant", "content": ""}})
        self._has_text = True
        yield self._chunk(0, {"delta": {"content": text}} if self._is_chat else {"text": text})

    def of_end(self, response: Object) -> Iterator[Object]:
        """All that `of_text` has not given, a choice at a time."""
        self._head |= {key: response[key] for key in _KNOWN_AT_THE_END if response.get(key)}
        parts = _message_parts if self._is_chat else _text_parts
        nothing: Object = {"delta": {}} if self._is_chat else {"text": ""}
        for place, choice in enumerate(response.get("choices") or ()):
            index, has_text = choice.get("index", place), self._has_text and place == 0
            for part in parts(choice, has_text=has_text):
                yield self._chunk(index, part)
            ending = {key: value for key, value in choice.items() if key not in _OUTPUT}
            yield self._chunk(index, ending | nothing)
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
