"""The choices of a reply in one form, whichever route gave it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

_REASONING = ("reasoning", "reasoning_content", "reasoning_details")


class Reply(NamedTuple):
    """One choice of a chat or a completion, one Response, or one embedding."""

    text: str = ""
    finish_reason: str | None = None
    tool_calls: Sequence[Any] = ()
    refusal: str = ""
    has_reasoning: bool = False
    has_logprobs: bool = False
    data: Any = None
    """Audio, or an embedding's vector."""
    is_embedding: bool = False

    @property
    def content(self) -> Any:
        if self.data or self.is_embedding:
            return self.data
        return self.tool_calls if self.tool_calls and not self.text.strip() else self.text


def replies_in(body: dict[str, Any]) -> list[Reply]:
    if "choices" in body:
        return [_of_choice(choice) for choice in _objects(body["choices"])]
    if "output" in body:
        return [_of_response(body)]
    vectors = (item.get("embedding") for item in _objects(body.get("data")))
    return [Reply(data=vector, is_embedding=True) for vector in vectors]


def _of_choice(choice: dict[str, Any]) -> Reply:
    [message, *_] = _objects([choice.get("message"), {"content": choice.get("text")}])
    content, reason = message.get("content"), choice.get("finish_reason")
    parts = _objects(content)
    return Reply(
        text=content if isinstance(content, str) else _joined(parts, "text"),
        finish_reason=str(reason) if reason else None,
        tool_calls=_objects(message.get("tool_calls") or [message.get("function_call") or None]),
        refusal=_joined([message, *parts], "refusal"),
        has_reasoning=any(map(message.get, _REASONING)),
        has_logprobs=bool(choice.get("logprobs")),
        data=message.get("audio"),
    )


def _of_response(body: dict[str, Any]) -> Reply:
    def items(kind: str) -> list[dict[str, Any]]:
        return [item for item in _objects(body["output"]) if item.get("type") == kind]

    parts = [part for message in items("message") for part in _objects(message.get("content"))]
    calls = items("function_call")
    reason = "tool_calls" if calls else "stop"
    if body.get("status") != "completed":
        reason = str((body.get("incomplete_details") or {}).get("reason") or body.get("status"))
    return Reply(
        text=_joined(parts, "text"),
        finish_reason="length" if reason == "max_output_tokens" else reason,
        tool_calls=calls,
        refusal=_joined(parts, "refusal"),
        has_reasoning=bool(items("reasoning")),
    )


def _objects(values: Any) -> list[dict[str, Any]]:
    """The reply may be any server's, and one odd reply must not stop the output."""
    return [each for each in values if isinstance(each, dict)] if isinstance(values, list) else []


def _joined(parts: list[dict[str, Any]], key: str) -> str:
    return "".join(part[key] for part in parts if isinstance(part.get(key), str))
