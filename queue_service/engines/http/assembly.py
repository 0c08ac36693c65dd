"""Put a stream's chunks together into the response that the server would have sent whole.

Servers differ in how they cut a reply, and add fields of their own. A field is joined only where
its rule is known. For anything else that comes in pieces, `UnjoinableError` tells the caller to
ask again without streaming.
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
from queue_service.engines.protocol import Answer, Attempt, PassingError
from queue_service.protocol import usage
from queue_service.protocol.bodies import CHAT

Object = dict[str, Any]

# Fields that only a chunk has, or that we asked for in order to resume.
_NOT_IN_HEAD = {"choices", "object", "obfuscation", "prompt_token_ids"}
_NOT_IN_CHOICE = {"index", "token_ids", "prompt_token_ids"}

# The fields of a message, each under the name of the field that holds it.
_CONCATENATED = {
    "delta": {"content", "refusal", "reasoning", "reasoning_content", "annotations"},
    "function": {"name", "arguments"},
    "function_call": {"name", "arguments"},
    "custom": {"name", "input"},
    "audio": {"transcript", "data"},
    "reasoning_details": {"text", "summary"},
}
_REPEATED = {"role", "id", "type", "name", "format", "channel"}
# Lists whose items come in pieces, and the fields by which a piece names its item.
_ITEM_KEYS = {"tool_calls": ("id", "index"), "reasoning_details": ("id", "index", "type")}
_LONGEST_TOKEN = 4
"""In tokens of the usual length."""


class UnjoinableError(PassingError):
    """The chunks don't show what the whole reply would have been."""

    def __init__(self) -> None:
        super().__init__("The server streamed its reply in pieces that can't be put together.")


class Piece(NamedTuple):
    """What some chunks add to the first choice."""

    text: str = ""
    token_ids: tuple[int, ...] | None = ()
    """None where output came without its token ids, or was more than text."""
    prompt_ids: list[int] | None = None
    is_last: bool = False
    made: int = 0
    """The new tokens of all choices, as far as the chunks show."""


def join(pieces: list[Piece]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    known = all(piece.token_ids is not None for piece in pieces)
    return Piece(
        "".join([piece.text for piece in pieces]),
        tuple(token for piece in pieces for token in piece.token_ids or ()) if known else None,
        next((piece.prompt_ids for piece in pieces if piece.prompt_ids), None),
        any(piece.is_last for piece in pieces),
        sum(piece.made for piece in pieces),
    )


class _Fragments(list[str]):
    """A string that is still arriving."""


class Assembly:
    """One streamed reply. `add` takes each chunk, and `answer` gives the whole."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._head: Object = {}
        self._choices: dict[int, Object] = defaultdict(dict)
        # A server that counts in UTF-16 may cut an emoji in two. This holds the first half back.
        self._decoder = codecs.getincrementaldecoder("utf-16-le")("replace")

    def add(self, chunk: Object) -> Piece:
        head = {key: chunk[key] for key in chunk.keys() - _NOT_IN_HEAD if chunk[key]}
        if "usage" in head and (earlier := self._head.get("usage")):
            # A chunk may bring only some of the counts, with the others missing or 0.
            head["usage"] |= {key: n for key, n in earlier.items() if not head["usage"].get(key)}
        self._head |= head
        pieces = []
        for choice in chunk.get("choices") or ():
            if delta := choice.get("delta"):
                choice["delta"] = replies.normalized(delta)
            index = choice.get("index") or 0
            _merge_choice(self._choices[index], choice)
            if index == 0:
                pieces.append(self._piece(chunk, choice))
            else:
                pieces.append(Piece(made=_count_tokens(choice)))
        return join(pieces)

    def answer(self, *, saw_done: bool) -> Answer:
        # Some servers send no [DONE]. Their stream is whole once every choice and the usage came.
        if not saw_done and "usage" not in self._head:
            raise PassingError("The server's stream ended before the answer did.")
        choices = [self._whole_choice(index) for index in self._choices]
        response = dict(sorted(self._head.items())) | {"choices": choices}
        # This joins the halves of characters, and makes an infinity null.
        return replies.checked(self._attempt, orjson.loads(strict_json.dumps(response)))

    def _piece(self, chunk: Object, choice: Object) -> Piece:
        delta, token_ids = choice.get("delta") or {}, choice.get("token_ids")
        text = delta.get("content") or choice.get("text") or ""
        if not isinstance(text, str) or not all(map(_is_token_id, token_ids or ())):
            raise PassingError("The server's reply does not have OpenAI's shape.")
        is_parsed = any(value for key, value in delta.items() if key not in ("role", "content"))
        is_last = bool(choice.get("finish_reason"))
        return Piece(
            self._decoder.decode(text.encode("utf-16-le", "surrogatepass"), is_last),
            None if is_parsed or (text and token_ids is None) else tuple(token_ids or ()),
            chunk.get("prompt_token_ids") or choice.get("prompt_token_ids"),
            is_last,
            _count_tokens(choice),
        )

    def _whole_choice(self, index: int) -> Object:
        choice: Object = {"index": index, "logprobs": None} | self._choices[index]
        delta, text = choice.pop("delta", {}), "".join(choice.pop("text", ()))
        if self._attempt.url != CHAT:
            if delta.get("content") and not text:
                raise UnjoinableError  # It streams a completion as if it were a chat.
            return choice | {"text": text}
        message = _whole_message(delta, _tool_names(self._attempt.body))
        has_output = any(value for key, value in message.items() if key != "role")
        if not has_output and (text or choice.get("message")):
            raise UnjoinableError  # The output came in some other field than `delta`.
        return choice | {"message": message}


def _count_tokens(choice: Object) -> int:
    """Without token ids it is a guess. Most servers send each token in a chunk of its own."""
    if token_ids := choice.get("token_ids"):
        return len(token_ids)
    size = usage.estimate([choice.get("delta"), choice.get("text")])
    return round(size) if size > _LONGEST_TOKEN else int(size > 0)


def _merge_choice(whole: Object, part: Object) -> None:
    for key, value in part.items():
        if value is None or key in _NOT_IN_CHOICE:
            continue
        if key == "delta":
            _merge(whole.setdefault(key, {}), value, key)
        elif key == "text":
            whole.setdefault(key, []).append(value)
        elif key == "logprobs":
            for name, figures in value.items():
                if figures is not None:
                    whole.setdefault(key, {}).setdefault(name, []).extend(figures)
        elif key == "finish_reason" and value == "stop" and whole.get(key):
            continue  # Proxies close with a "stop" of their own, after the true reason.
        elif value or key not in whole:
            whole[key] = value


def _merge(whole: Object, part: Object, holder: str) -> None:
    """Add a piece of a message, or of the object that is its field `holder`."""
    for key, value in part.items():
        if value is None:
            continue
        if key in _CONCATENATED.get(holder, ()) and isinstance(value, list):
            whole.setdefault(key, []).extend(value)
        elif key in _CONCATENATED.get(holder, ()):
            whole.setdefault(key, _Fragments()).append(value)
        elif key in _ITEM_KEYS:
            for piece in value:
                _merge(_item_of(piece, whole.setdefault(key, []), _ITEM_KEYS[key]), piece, key)
        elif isinstance(value, dict):
            _merge(whole.setdefault(key, {}), value, key)
        elif not isinstance(value, str | list) or not whole.get(key):
            whole[key] = value
        elif value and not (key in _REPEATED and value == whole[key]):
            raise UnjoinableError


def _item_of(piece: Object, items: list[Object], keys: tuple[str, ...]) -> Object:
    """The latest item that agrees with the piece in each key that both have, or else a new one."""
    named = {key: piece[key] for key in keys if piece.get(key) not in (None, "")}
    for item in reversed(items) if named.keys() & {"id", "index"} else items[-1:]:
        if all(item.get(key) in (None, "", value) for key, value in named.items()):
            return item
    items.append({})
    return items[-1]


def _whole_message(delta: Object, tools: set[str]) -> Object:
    if calls := delta.pop("tool_calls", None):
        calls.sort(key=_index)
        delta["tool_calls"] = [_whole_call(call, tools, call is calls[-1]) for call in calls]
    delta.get("reasoning_details", []).sort(key=_index)
    if function := delta.pop("function_call", None):
        delta["function_call"] = _whole_function(function, tools, is_last=True)
    message: Object = {"role": "assistant", "content": ""} | _joined(delta)
    if data := (message.get("audio") or {}).get("data"):
        message["audio"]["data"] = _joined_base64(data)
    if not message["content"] and any(message[key] for key in message.keys() - {"role", "name"}):
        message["content"] = None
    return message


def _index(item: Object) -> int:
    return int(item.get("index", 0))


def _whole_call(call: Object, tools: set[str], is_last: bool) -> Object:
    call.pop("index", None)
    if custom := call.get("custom"):
        return call | {"custom": custom | {"name": _name(custom, tools)}}
    function = _whole_function(call.get("function", {}), tools, is_last)
    return {"type": "function"} | call | {"function": function}


def _whole_function(function: Object, tools: set[str], is_last: bool) -> Object:
    """Arguments that are not JSON stand only where the model may have been cut off in them."""
    pieces = function.get("arguments", ())
    name, arguments = _name(function, tools), "".join(pieces)
    # A second name or opening brace may start another call, or repeat all arguments so far.
    starts_again = name != "".join(function["name"]) or sum(p[:1] == "{" for p in pieces) > 1
    if starts_again or (arguments and not is_last):
        try:
            json.loads(arguments)
        except (ValueError, RecursionError):
            raise UnjoinableError from None
    return function | {"name": name, "arguments": arguments}


def _name(function: Object, tools: set[str]) -> str:
    """Some servers cut a name into pieces, and others repeat it in each chunk."""
    pieces = function.get("name", ())
    if (joined := "".join(pieces)) in tools:
        return joined
    try:
        (name,) = set(pieces) - {""}
    except ValueError:
        raise UnjoinableError from None
    return str(name)


def _tool_names(body: Object) -> set[str]:
    tools = [tool.get("function") or tool.get("custom") for tool in body.get("tools") or ()]
    return {str(tool.get("name")) for tool in (*tools, *(body.get("functions") or ())) if tool}


def _joined(value: Any) -> Any:
    if isinstance(value, _Fragments):
        return "".join(value)
    if isinstance(value, dict):
        return {key: _joined(item) for key, item in value.items()}
    return [_joined(item) for item in value] if isinstance(value, list) else value


def _joined_base64(text: str) -> str:
    """Each piece may have been encoded alone, with its own padding."""
    try:
        data = b"".join(map(base64.b64decode, re.findall("[^=]+=*", text)))
    except ValueError:
        raise UnjoinableError from None
    return base64.b64encode(data).decode()


def _is_token_id(token: object) -> bool:
    return type(token) is int and 0 <= token < 2**32
