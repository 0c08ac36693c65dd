"""Assemble a stream's chunks into the response that the server would send without streaming.

Servers split replies in different ways, and add their own fields. A field is merged only if its
rule is known. If any other field arrives in pieces, `AssemblyError` tells the caller to repeat the
request without streaming.
"""

import base64
import codecs
import json
import re
from collections import defaultdict
from typing import Any, NamedTuple

import orjson

from queue_service.base import strict_json
from queue_service.engines.http import replies
from queue_service.engines.protocol import Answer, Attempt, TransientError
from queue_service.protocol import usage
from queue_service.protocol.bodies import CHAT
from queue_service.protocol.body_fields import Object

# Fields that only chunks have, or that were requested only for resuming.
_DROPPED_FIELDS = {"choices", "object", "obfuscation", "prompt_token_ids"}
_DROPPED_CHOICE_FIELDS = {"index", "token_ids", "prompt_token_ids"}

# Message fields whose pieces are concatenated, by the name of their parent field.
_CONCATENATED = {
    "delta": {"content", "refusal", "reasoning", "reasoning_content", "annotations"},
    "function": {"name", "arguments"},
    "function_call": {"name", "arguments"},
    "custom": {"name", "input"},
    "audio": {"transcript", "data"},
    "reasoning_details": {"text", "summary"},
}
_REPEATED = {"role", "id", "type", "name", "format", "channel"}
# Lists whose items arrive in pieces, and the fields that identify a piece's item.
_ITEM_KEYS = {"tool_calls": ("id", "index"), "reasoning_details": ("id", "index", "type")}
_MAX_TOKEN_SIZE = 4
"""The longest text that is counted as one token, in multiples of an average token's length."""


class AssemblyError(TransientError):
    """The complete response can't be determined from the chunks."""

    def __init__(self) -> None:
        super().__init__("The server streamed its reply in chunks that can't be assembled.")


class Piece(NamedTuple):
    """The output that one or more chunks add to the first choice."""

    text: str = ""
    token_ids: tuple[int, ...] | None = ()
    """None if the output had no token ids, or was more than text."""
    prompt_ids: list[int] | None = None
    is_last: bool = False
    new_tokens: int = 0
    """The number of new tokens in all choices, estimated if the chunks have no token ids."""


def join(pieces: list[Piece]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    known = all(piece.token_ids is not None for piece in pieces)
    return Piece(
        "".join([piece.text for piece in pieces]),
        tuple(token for piece in pieces for token in piece.token_ids or ()) if known else None,
        next((piece.prompt_ids for piece in pieces if piece.prompt_ids), None),
        any(piece.is_last for piece in pieces),
        sum(piece.new_tokens for piece in pieces),
    )


class _Fragments(list[str]):
    """A string that is still arriving."""


class StreamAssembler:
    """Assembles one streamed reply. Call `add` with each chunk, and then `answer`."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._fields: Object = {}
        self._choices: dict[int, Object] = defaultdict(dict)
        # A server that uses UTF-16 may split a surrogate pair. This buffers the first half.
        self._decoder = codecs.getincrementaldecoder("utf-16-le")("replace")

    def add(self, chunk: Object) -> Piece:
        fields = {key: chunk[key] for key in chunk.keys() - _DROPPED_FIELDS if chunk[key]}
        if "usage" in fields and (earlier := self._fields.get("usage")):
            # A chunk may have only some of the counts, with the others missing or 0.
            fields["usage"] |= {
                key: n for key, n in earlier.items() if not fields["usage"].get(key)
            }
        self._fields |= fields
        pieces = []
        for choice in chunk.get("choices") or ():
            if delta := choice.get("delta"):
                choice["delta"] = replies.normalize(delta)
            index = choice.get("index") or 0
            _merge_choice(self._choices[index], choice)
            if index == 0:
                pieces.append(self._piece(chunk, choice))
            else:
                pieces.append(Piece(new_tokens=_count_tokens(choice)))
        return join(pieces)

    def answer(self, *, saw_done: bool) -> Answer:
        # Some servers send no [DONE]. Their stream is complete once all choices and usage arrive.
        if not saw_done and "usage" not in self._fields:
            raise TransientError("The server's stream ended before the answer did.")
        choices = [self._assemble_choice(index) for index in self._choices]
        response = dict(sorted(self._fields.items())) | {"choices": choices}
        # The round trip joins surrogate pairs, and replaces infinities with null.
        return replies.validate(self._attempt, orjson.loads(strict_json.dumps(response)))

    def _piece(self, chunk: Object, choice: Object) -> Piece:
        delta, token_ids = choice.get("delta") or {}, choice.get("token_ids")
        text = delta.get("content") or choice.get("text") or ""
        if not isinstance(text, str) or not all(map(_is_token_id, token_ids or ())):
            raise TransientError("The server's reply is not in OpenAI's format.")
        is_parsed = any(value for key, value in delta.items() if key not in ("role", "content"))
        is_last = bool(choice.get("finish_reason"))
        return Piece(
            self._decoder.decode(text.encode("utf-16-le", "surrogatepass"), is_last),
            None if is_parsed or (text and token_ids is None) else tuple(token_ids or ()),
            chunk.get("prompt_token_ids") or choice.get("prompt_token_ids"),
            is_last,
            _count_tokens(choice),
        )

    def _assemble_choice(self, index: int) -> Object:
        choice: Object = {"index": index, "logprobs": None} | self._choices[index]
        delta, text = choice.pop("delta", {}), "".join(choice.pop("text", ()))
        if self._attempt.url != CHAT:
            if delta.get("content") and not text:
                raise AssemblyError  # The server streams a completion in the chat format.
            return choice | {"text": text}
        message = _assemble_message(delta, _tool_names(self._attempt.body))
        has_output = any(value for key, value in message.items() if key != "role")
        if not has_output and (text or choice.get("message")):
            raise AssemblyError  # The output came in some other field than `delta`.
        return choice | {"message": message}


def _count_tokens(choice: Object) -> int:
    """Count the token ids, or else estimate. Most servers send one token per chunk."""
    if token_ids := choice.get("token_ids"):
        return len(token_ids)
    size = usage.estimate([choice.get("delta"), choice.get("text")])
    return round(size) if size > _MAX_TOKEN_SIZE else int(size > 0)


def _merge_choice(merged: Object, part: Object) -> None:
    for key, value in part.items():
        if value is None or key in _DROPPED_CHOICE_FIELDS:
            continue
        if key == "delta":
            _merge(merged.setdefault(key, {}), value, key)
        elif key == "text":
            merged.setdefault(key, []).append(value)
        elif key == "logprobs":
            for name, entries in value.items():
                if entries is not None:
                    merged.setdefault(key, {}).setdefault(name, []).extend(entries)
        elif key == "finish_reason" and value == "stop" and merged.get(key):
            continue  # Some proxies send their own "stop" after the real reason.
        elif value or key not in merged:
            merged[key] = value


def _merge(merged: Object, part: Object, parent: str) -> None:
    """Merge a piece of a message, or of the object in its field `parent`."""
    for key, value in part.items():
        if value is None:
            continue
        if key in _CONCATENATED.get(parent, ()) and isinstance(value, list):
            merged.setdefault(key, []).extend(value)
        elif key in _CONCATENATED.get(parent, ()):
            merged.setdefault(key, _Fragments()).append(value)
        elif key in _ITEM_KEYS:
            for piece in value:
                _merge(_find_item(piece, merged.setdefault(key, []), _ITEM_KEYS[key]), piece, key)
        elif isinstance(value, dict):
            _merge(merged.setdefault(key, {}), value, key)
        elif not isinstance(value, str | list) or not merged.get(key):
            merged[key] = value
        elif value and not (key in _REPEATED and value == merged[key]):
            raise AssemblyError


def _find_item(piece: Object, items: list[Object], keys: tuple[str, ...]) -> Object:
    """Return the latest item that matches the piece on every key that both have, or add one."""
    named = {key: piece[key] for key in keys if piece.get(key) not in (None, "")}
    for item in reversed(items) if named.keys() & {"id", "index"} else items[-1:]:
        if all(item.get(key) in (None, "", value) for key, value in named.items()):
            return item
    items.append({})
    return items[-1]


def _assemble_message(delta: Object, tools: set[str]) -> Object:
    if calls := delta.pop("tool_calls", None):
        calls.sort(key=_index)
        delta["tool_calls"] = [_assemble_call(call, tools, call is calls[-1]) for call in calls]
    delta.get("reasoning_details", []).sort(key=_index)
    if function := delta.pop("function_call", None):
        delta["function_call"] = _assemble_function(function, tools, is_last=True)
    message: Object = {"role": "assistant", "content": ""} | _join_fragments(delta)
    if data := (message.get("audio") or {}).get("data"):
        message["audio"]["data"] = _join_base64(data)
    if not message["content"] and any(message[key] for key in message.keys() - {"role", "name"}):
        message["content"] = None
    return message


def _index(item: Object) -> int:
    return int(item.get("index", 0))


def _assemble_call(call: Object, tools: set[str], is_last: bool) -> Object:
    call.pop("index", None)
    if custom := call.get("custom"):
        return call | {"custom": custom | {"name": _name(custom, tools)}}
    function = _assemble_function(call.get("function", {}), tools, is_last)
    return {"type": "function"} | call | {"function": function}


def _assemble_function(function: Object, tools: set[str], is_last: bool) -> Object:
    """Arguments that aren't valid JSON are accepted only if the model may have been cut off."""
    pieces = function.get("arguments", ())
    name, arguments = _name(function, tools), "".join(pieces)
    # A second name or opening brace may start another call, or repeat all arguments so far.
    starts_again = name != "".join(function["name"]) or sum(p[:1] == "{" for p in pieces) > 1
    if starts_again or (arguments and not is_last):
        try:
            json.loads(arguments)
        except (ValueError, RecursionError):
            raise AssemblyError from None
    return function | {"name": name, "arguments": arguments}


def _name(function: Object, tools: set[str]) -> str:
    """Return the function's name. Some servers split it, and others repeat it in each chunk."""
    pieces = function.get("name", ())
    if (joined := "".join(pieces)) in tools:
        return joined
    try:
        (name,) = set(pieces) - {""}
    except ValueError:
        raise AssemblyError from None
    return str(name)


def _tool_names(body: Object) -> set[str]:
    tools = [tool.get("function") or tool.get("custom") for tool in body.get("tools") or ()]
    return {str(tool.get("name")) for tool in (*tools, *(body.get("functions") or ())) if tool}


def _join_fragments(value: Any) -> Any:
    if isinstance(value, _Fragments):
        return "".join(value)
    if isinstance(value, dict):
        return {key: _join_fragments(item) for key, item in value.items()}
    return [_join_fragments(item) for item in value] if isinstance(value, list) else value


def _join_base64(text: str) -> str:
    """Each piece may have been encoded alone, with its own padding."""
    try:
        data = b"".join(map(base64.b64decode, re.findall("[^=]+=*", text)))
    except ValueError:
        raise AssemblyError from None
    return base64.b64encode(data).decode()


def _is_token_id(token: object) -> bool:
    return type(token) is int and 0 <= token < 2**32
