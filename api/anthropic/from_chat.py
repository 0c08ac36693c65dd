"""Translate a chat completion into Anthropic's message."""

from contextlib import suppress

import orjson

from queue_service.protocol import ids
from queue_service.protocol.body_fields import Object
from queue_service.protocol.usage import Usage

_STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}


def empty_message(request_id: str, model: str) -> Object:
    return {
        "id": f"msg_{ids.to_hex(request_id)}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(Usage()),
    }


def outcome(response: Object, *, with_thinking: bool) -> Object:
    """The fields of a message that depend on its answer."""
    choice = response["choices"][0]
    content = _blocks(choice["message"], with_thinking=with_thinking)
    reason, sequence = _STOP_REASONS.get(choice.get("finish_reason"), "end_turn"), None
    if reason == "end_turn" and any(block["type"] == "tool_use" for block in content):
        reason = "tool_use"
    elif reason == "end_turn" and isinstance(choice.get("stop_reason"), str):
        reason, sequence = "stop_sequence", choice["stop_reason"]
    usage = _usage(Usage.of(response))
    return {"content": content, "stop_reason": reason, "stop_sequence": sequence, "usage": usage}


def _blocks(message: Object, *, with_thinking: bool) -> list[Object]:
    blocks = []
    if with_thinking and (thinking := message.get("reasoning") or message.get("reasoning_content")):
        blocks.append({"type": "thinking", "thinking": thinking, "signature": ""})
    if text := message.get("content") or message.get("refusal"):
        blocks.append({"type": "text", "text": text})
    return blocks + list(map(_tool_use, message.get("tool_calls") or ()))


def _tool_use(call: Object) -> Object:
    """Arguments that are no JSON object come as text, so that no tool runs on a guess."""
    name, text = call["function"]["name"], call["function"].get("arguments") or "{}"
    with suppress(orjson.JSONDecodeError):
        if isinstance(arguments := orjson.loads(text), dict):
            return {"type": "tool_use", "id": call["id"], "name": name, "input": arguments}
    return {"type": "text", "text": f"{name}({text})"}


def _usage(usage: Usage) -> Object:
    """Anthropic's `input_tokens` leaves out the cached ones."""
    cached = min(usage.cached_tokens, usage.input_tokens)
    return {
        "input_tokens": usage.input_tokens - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output_tokens,
    }
