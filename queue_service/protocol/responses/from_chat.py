"""Build a Response object from a chat answer or a status, and summarize one for a status."""

import time
from datetime import datetime
from typing import Any

from queue_service.protocol import failures
from queue_service.protocol.body_fields import Object
from queue_service.protocol.finish_reasons import CALLED_TOOL, OUT_OF_TOKENS, STOPPED
from queue_service.protocol.responses import naming
from queue_service.protocol.usage import Usage

STARTED_OVER = "started_over"
"""Marks a result whose text may not continue what a stream sent earlier."""
NO_OUTCOME = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))

_ECHOED: Object = {
    "model": "",
    "instructions": None,
    "max_output_tokens": None,
    "max_tool_calls": None,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_logprobs": 0,
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"effort": None, "summary": None},
    "truncation": "disabled",
    "metadata": {},
    "store": True,
    "background": False,
    "user": None,
    "safety_identifier": None,
    "prompt_cache_key": None,
}
_OUT_OF_TOKENS = "max_output_tokens"


def from_chat(request_id: str, body: Object, chat: Object) -> Object:
    """Convert a chat answer. It may come from any server, so every field is treated as optional."""
    choice = _object(next(iter(chat.get("choices") or ()), None))
    reason = _why_incomplete(_string(choice.get("finish_reason")).lower())
    state, now = "incomplete" if reason else "completed", int(time.time())
    return _blank(request_id, body) | {
        "created_at": now,
        "completed_at": None if reason else now,
        "status": state,
        "incomplete_details": reason and {"reason": reason},
        "output": _output(request_id, choice, state),
        "usage": Usage.of(chat).document(),
    }


def _why_incomplete(finish_reason: str) -> str | None:
    if finish_reason in ("", *STOPPED, *CALLED_TOOL):
        return None
    return _OUT_OF_TOKENS if finish_reason in OUT_OF_TOKENS else finish_reason


def from_status(status: Object, body: Object) -> Object:
    """A request's Response. While the request is on Kafka, its body and time may be unknown."""
    if status["status"] == "succeeded":
        result: Object = status["response"]
        return result
    created = status["created_at"]
    return _blank(status["id"], body) | {
        "model": status["model"] or "",
        "created_at": int(datetime.fromisoformat(created).timestamp() if created else time.time()),
        "status": naming.state(status),
        "error": _error(status),
    }


def summary(response: Object) -> Object:
    """A status's `text`, `finish_reason` and `usage`, from a Response that `from_chat` built."""
    output = response["output"]
    parts = [part for item in output if item["type"] == "message" for part in item["content"]]
    cut = (response["incomplete_details"] or {}).get("reason")
    usual = "tool_calls" if any(item["type"] == "function_call" for item in output) else "stop"
    return {
        "text": next((part["text"] for part in parts if part["type"] == "output_text"), None),
        "finish_reason": "length" if cut == _OUT_OF_TOKENS else cut or usual,
        "usage": response["usage"],
    }


def message_item(request_id: str, content: list[Object], state: str) -> Object:
    head = {"id": naming.item_id("msg", request_id, 0), "type": "message", "role": "assistant"}
    return head | {"status": state, "content": content}


def text_part(text: str, logprobs: list[Object] | None = None) -> Object:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs or []}


def _blank(request_id: str, body: Object) -> Object:
    echo = {
        name: usual if body.get(name) is None else body[name] for name, usual in _ECHOED.items()
    }
    text = body.get("text") or {}
    return {
        "id": naming.response_id(request_id),
        "object": "response",
        "output": [],
        **NO_OUTCOME,
        **echo,
        "text": text | {"format": text.get("format") or {"type": "text"}},
        "previous_response_id": body.get("expanded_from"),
    }


def _error(status: Object) -> Object | None:
    """OpenAI's SDK accepts only its own codes in `code`, so the service's code goes in `type`."""
    if naming.state(status) != "failed":
        return None
    error = status["error"] or {"code": "expired", "message": "The request expired."}
    is_callers_error = status["status"] == "failed" and failures.http_status(error["code"]) < 500
    code = "invalid_prompt" if is_callers_error else "server_error"
    return {"code": code, "message": error["message"], "type": error["code"]}


def _output(request_id: str, choice: Object, state: str) -> list[Object]:
    message, items = _object(choice.get("message")), []
    if thought := _string(message.get("reasoning") or message.get("reasoning_content")):
        head: Object = {"id": naming.item_id("rs", request_id, 0), "type": "reasoning"}
        items.append(
            head | {"summary": [], "content": [{"type": "reasoning_text", "text": thought}]}
        )
    calls = [
        _call(request_id, i, call, state) for i, call in enumerate(_list(message, "tool_calls"))
    ]
    text, refusal = _string(message.get("content")), _string(message.get("refusal"))
    content = [{"type": "refusal", "refusal": refusal}] if refusal else []
    if text or not (items or calls or content):
        logprobs = [_logprob(token) for token in _list(_object(choice.get("logprobs")), "content")]
        content.insert(0, text_part(text, logprobs))
    if content:
        items.append(message_item(request_id, content, state))
    return items + calls


def _call(request_id: str, index: int, call: Object, state: str) -> Object:
    function = _object(call.get("function"))
    return {
        "id": naming.item_id("fc", request_id, index),
        "type": "function_call",
        "status": state,
        "call_id": _string(call.get("id")) or naming.item_id("call", request_id, index),
        "name": _string(function.get("name")),
        "arguments": _string(function.get("arguments")),
    }


def _logprob(token: Object) -> Object:
    return _token_logprob(token) | {
        "top_logprobs": [_token_logprob(t) for t in _list(token, "top_logprobs")]
    }


def _token_logprob(token: Object) -> Object:
    spelling = _string(token.get("token"))
    encoded = token.get("bytes") or list(spelling.encode(errors="replace"))
    return {"token": spelling, "bytes": encoded, "logprob": token.get("logprob")}


def _object(value: Any) -> Object:
    return value if isinstance(value, dict) else {}


def _list(holder: Object, key: str) -> list[Object]:
    found = holder.get(key)
    return [_object(value) for value in found] if isinstance(found, list) else []


def _string(value: Any) -> str:
    return value if isinstance(value, str) else ""
