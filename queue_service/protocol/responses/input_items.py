"""A response's input, as `input_items` lists it."""

from queue_service.protocol.body_fields import Object
from queue_service.protocol.responses import naming
from queue_service.protocol.responses.from_chat import text_part
from queue_service.protocol.responses.to_chat import items_of, text_of


def input_items(request_id: str, body: Object) -> list[Object]:
    """List the input with new item ids, since the sender's may be missing or repeated."""
    return [
        {"id": naming.item_id("item", request_id, index), "status": "completed"} | _listed(item)
        for index, item in enumerate(items_of(body))
    ]


def _listed(item: Object) -> Object:
    match item.get("type"):
        case "function_call":
            return {name: item[name] for name in ("type", "call_id", "name", "arguments")}
        case "function_call_output":
            output = item["output"] if isinstance(item["output"], str) else _parts(item["output"])
            return {"type": item["type"], "call_id": item["call_id"], "output": output}
        case "reasoning":
            return {"type": "reasoning", "summary": []}
    is_output = item["role"] == "assistant"
    content = [text_part(text_of(item["content"]))] if is_output else _parts(item["content"])
    return {"type": "message", "role": item["role"], "content": content}


def _parts(content: str | list[Object]) -> list[Object]:
    if isinstance(content, str):
        return [{"type": "input_text", "text": content}]
    return [
        {
            "type": "input_image",
            "image_url": part["image_url"],
            "detail": part.get("detail") or "auto",
        }
        if part["type"] == "input_image"
        else {"type": "input_text", "text": text_of([part])}
        for part in content
    ]
