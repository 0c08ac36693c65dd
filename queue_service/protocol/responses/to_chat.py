"""Convert a validated Responses body into the chat body that an engine takes."""

from typing import Any

from queue_service.protocol.body_fields import Decoding, Object
from queue_service.protocol.responses.body import LOGPROBS

_ALIKE = {*Decoding.model_fields, "chat_template_kwargs", "safety_identifier", "prompt_cache_key"}


def to_chat(body: Object) -> Object:
    text = body.get("text") or {}
    has_logprobs = LOGPROBS in (body.get("include") or ())
    translated = {
        "messages": _messages(body),
        "max_tokens": body.get("max_output_tokens"),
        "response_format": _format(text.get("format")),
        "verbosity": text.get("verbosity"),
        "reasoning_effort": (body.get("reasoning") or {}).get("effort"),
        "logprobs": has_logprobs or None,
        "top_logprobs": body.get("top_logprobs") if has_logprobs else None,
    }
    alike = {name: value for name, value in body.items() if name in _ALIKE}
    return _given(alike | translated | _tools(body))


def items_of(body: Object) -> list[Object]:
    """The input as a list, however it was given."""
    given = body["input"]
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def text_of(content: str | list[Object]) -> str:
    if isinstance(content, str):
        return content
    return "".join(part["refusal" if part["type"] == "refusal" else "text"] for part in content)


def _messages(body: Object) -> list[Object]:
    """Reasoning items are dropped, since chat has no standard field for them."""
    instructions = body.get("instructions")
    messages = [{"role": "system", "content": instructions}] if instructions else []
    for item in items_of(body):
        match item.get("type") or "message":
            case "message":
                messages.append(_message(item))
            case "function_call":
                _add_call(messages, item)
            case "function_call_output":
                reply = {"tool_call_id": item["call_id"], "content": _content(item["output"])}
                messages.append({"role": "tool"} | reply)
    return _merge_system_messages(messages)


def _message(item: Object) -> Object:
    if item["role"] == "user":
        return {"role": "user", "content": _content(item["content"])}
    # Few chat templates know the role `developer`.
    role = "assistant" if item["role"] == "assistant" else "system"
    return {"role": role, "content": text_of(item["content"])}


def _merge_system_messages(messages: list[Object]) -> list[Object]:
    """Merge the leading system messages, since many chat templates accept only one."""
    count = next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))
    opening = "\n\n".join(message["content"] for message in messages[:count])
    return [{"role": "system", "content": opening}, *messages[count:]] if count else messages


def _add_call(messages: list[Object], item: Object) -> None:
    """In chat, a turn's text and all its calls are one message."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": None})
    function = {"name": item["name"], "arguments": item["arguments"]}
    call = {"id": item["call_id"], "type": "function", "function": function}
    messages[-1].setdefault("tool_calls", []).append(call)


def _content(content: str | list[Object]) -> str | list[Object]:
    if isinstance(content, str):
        return content
    parts = [_part(part) for part in content]
    is_one_text = len(parts) <= 1 and all(part["type"] == "text" for part in parts)
    return text_of(content) if is_one_text else parts


def _part(part: Object) -> Object:
    if part["type"] != "input_image":
        return {"type": "text", "text": text_of([part])}
    detail = "high" if part.get("detail") == "original" else part.get("detail")
    return {"type": "image_url", "image_url": _given({"url": part["image_url"], "detail": detail})}


def _format(asked: Object | None) -> Object | None:
    if not asked or asked["type"] == "text":
        return None
    if asked["type"] == "json_object":
        return asked
    schema = {name: asked.get(name) for name in ("name", "description", "schema", "strict")}
    return {"type": "json_schema", "json_schema": _given(schema)}


def _tools(body: Object) -> Object:
    tools, choice = body.get("tools"), body.get("tool_choice")
    if not tools:
        return {}
    if isinstance(choice, dict) and choice["type"] == "allowed_tools":
        allowed = {tool["name"] for tool in choice["tools"]}
        tools, choice = [tool for tool in tools if tool["name"] in allowed], choice["mode"]
    return {
        "tools": [_function(tool) for tool in tools],
        "tool_choice": _function(choice) if isinstance(choice, dict) else choice,
        "parallel_tool_calls": body.get("parallel_tool_calls"),
    }


def _function(flat: Object) -> Object:
    return {"type": "function", "function": _given(flat | {"type": None})}


def _given(fields: dict[str, Any]) -> Object:
    return {name: value for name, value in fields.items() if value is not None}
