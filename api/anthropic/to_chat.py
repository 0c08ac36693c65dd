"""Translate Anthropic's parameters into an envelope with a chat."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import orjson

from queue_service.api.anthropic.schemas import (
    Block,
    CountBody,
    DocumentBlock,
    ImageBlock,
    MessageBody,
    TextBlock,
    Tool,
    ToolChoice,
    ToolResultBlock,
    ToolUseBlock,
)
from queue_service.protocol.bodies import CHAT
from queue_service.protocol.body_fields import Object
from queue_service.protocol.envelope import Options, RefusedError

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_ALLOWED = {
    "system": {"text"},
    "user": {"text", "image", "document", "tool_result"},
    "assistant": {"text", "tool_use", "thinking", "redacted_thinking"},
}


def message_envelope(asked: MessageBody) -> Object:
    body = _conversation(asked) | _tool_choice(asked.tool_choice if asked.tools else None)
    body |= asked.model_dump(include={"max_tokens", "temperature", "top_p", "top_k"})
    body["stop"] = asked.stop_sequences or None
    if asked.output_config and (wanted := asked.output_config.format):
        schema = {"name": "answer", "schema": wanted.json_schema}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    options = asked.model_dump(include=set(Options.model_fields), exclude_none=True)
    return options | {"url": CHAT, "body": _without_nulls(body)}


def count_envelope(asked: CountBody) -> Object:
    """Only an engine has the model's tokenizer and template, so it is asked for one token."""
    return {"url": CHAT, "body": _without_nulls(_conversation(asked) | {"max_tokens": 1})}


def _conversation(asked: CountBody) -> Object:
    """The parameters that decide the prompt."""
    messages = list(_messages(asked))
    body: Object = {"model": asked.model, "messages": messages}
    body["tools"] = list(map(_function, asked.tools)) if asked.tools else None
    body["reasoning_effort"] = asked.output_config and asked.output_config.effort
    if asked.thinking:
        body["chat_template_kwargs"] = {"enable_thinking": asked.thinking.type != "disabled"}
    if messages and messages[-1]["role"] == "assistant":  # The start of the answer.
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    return body


def _messages(asked: CountBody) -> Iterator[Object]:
    for index, turn in enumerate(asked.messages):
        for kind in {block.type for block in turn.content} - _ALLOWED[turn.role]:
            message = f"messages[{index}]: a {turn.role} message can't have a {kind} block."
            raise RefusedError("invalid_request", message, param="messages")
    if system := _content(asked.system or ()):
        yield {"role": "system", "content": system}
    # Anthropic joins neighbours that have one role, and some chat templates refuse them.
    for role, turns in groupby(asked.messages, key=lambda turn: turn.role):
        blocks = [block for turn in turns for block in turn.content]
        yield from [_assistant(blocks)] if role == "assistant" else _inputs(role, blocks)


def _assistant(blocks: Sequence[Block]) -> Object:
    calls = [
        {
            "id": block.id,
            "type": "function",
            "function": {"name": block.name, "arguments": orjson.dumps(block.input).decode()},
        }
        for block in blocks
        if isinstance(block, ToolUseBlock)
    ]
    message = {"role": "assistant", "content": _content(blocks)}
    return message | {"tool_calls": calls} if calls else message


def _inputs(role: str, blocks: Sequence[Block]) -> Iterator[Object]:
    """A tool's message holds only text, so its images go into the user's message after it."""
    results = [block for block in blocks if isinstance(block, ToolResultBlock)]
    rest: list[Block] = []
    for result in results:
        rest += (block for block in result.content or () if isinstance(block, ImageBlock))
        text = _content(b for b in result.content or () if not isinstance(b, ImageBlock))
        content = f"Error: {text}" if result.is_error or result.status == "failed" else text
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
    if (own := _content([*rest, *blocks])) or not results:
        yield {"role": role, "content": own}


def _content(blocks: Iterable[Block]) -> str | list[Object]:
    """Plain text if possible, which every chat template takes."""
    parts = [part for block in blocks if (part := _part(block))]
    return "\n".join(p["text"] for p in parts) if all("text" in p for p in parts) else parts


def _part(block: Block) -> Object | None:
    match block:
        case TextBlock():
            return {"type": "text", "text": block.text}
        case DocumentBlock():
            lines = filter(None, (block.title, block.context, block.source.data))
            return {"type": "text", "text": "\n".join(lines)}
        case ImageBlock(source=source):
            url = (
                source.url
                if source.type == "url"
                else f"data:{source.media_type};base64,{source.data}"
            )
            return {"type": "image_url", "image_url": {"url": url}}
    return None


def _function(tool: Tool) -> Object:
    function = tool.model_dump(include={"name", "description", "strict"}, exclude_none=True)
    return {"type": "function", "function": function | {"parameters": tool.input_schema}}


def _tool_choice(choice: ToolChoice | None) -> Object:
    if choice is None:
        return {}
    if choice.type == "tool" and not choice.name:
        message = "tool_choice: the type 'tool' needs a `name`."
        raise RefusedError("invalid_request", message, param="tool_choice")
    named = {"type": "function", "function": {"name": choice.name}}
    parallel = False if choice.disable_parallel_tool_use else None
    return {"tool_choice": _CHOICES.get(choice.type, named), "parallel_tool_calls": parallel}


def _without_nulls(body: Object) -> Object:
    return {name: value for name, value in body.items() if value is not None}
