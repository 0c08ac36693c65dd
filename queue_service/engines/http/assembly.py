"""Put a stream's chunks together into the response that the server would have sent whole."""

from collections import defaultdict
from typing import Any, NamedTuple

from queue_service.bodies import CHAT, EMBEDDINGS
from queue_service.engines import parameters, responses
from queue_service.engines.protocol import Answer, Attempt, PassingError

Object = dict[str, Any]

# What OpenAI gives for a token that is too unlikely to have a figure.
LOWEST_LOGPROB = -9999.0

_HEAD = ("id", "created", "system_fingerprint", "service_tier", "usage")
_STREAMED = {"content", "text", "refusal", "reasoning", "reasoning_content", "arguments"}
_NOT_KEPT = {"index", "token_ids", "prompt_token_ids"}
_BROKEN_OFF = ("abort", "error")


class Piece(NamedTuple):
    """What some chunks add to the first choice."""

    text: str = ""
    token_ids: tuple[int, ...] | None = ()
    """None where output came without its token ids, or was more than text."""
    prompt_ids: list[int] | None = None
    is_last: bool = False


def join(pieces: list[Piece]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    known = all(piece.token_ids is not None for piece in pieces)
    return Piece(
        "".join([piece.text for piece in pieces]),
        tuple(token for piece in pieces for token in piece.token_ids or ()) if known else None,
        next((piece.prompt_ids for piece in pieces if piece.prompt_ids), None),
        any(piece.is_last for piece in pieces),
    )


class _Fragments(list[str]):
    """A string that is still arriving."""


class Assembly:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._head: Object = {}
        self._choices: dict[int, Object] = defaultdict(dict)

    def add(self, chunk: Object) -> Piece:
        self._head |= {key: chunk[key] for key in _HEAD if chunk.get(key)}
        pieces = []
        for choice in chunk.get("choices") or ():
            index = choice.get("index") or 0
            _merge(self._choices[index], choice)
            if index == 0:
                pieces.append(_piece(chunk, choice))
        return join(pieces)

    def answer(self, *, saw_done: bool) -> Answer:
        # Some servers send no [DONE]. Their stream is whole once every choice and the usage came.
        if not saw_done and not ("usage" in self._head and self._has_every_choice()):
            raise PassingError("The server's stream ended before the answer did.")
        choices = [self._whole_choice(index) for index in sorted(self._choices)]
        return checked(self._attempt, self._head | {"choices": choices})

    def _has_every_choice(self) -> bool:
        body = self._attempt.body
        prompts = 1 if self._attempt.url == CHAT else len(parameters.prompts(body))
        return len(self._choices) >= prompts * int(body.get("n") or 1)

    def _whole_choice(self, index: int) -> Object:
        choice: Object = {"index": index, "logprobs": None} | _joined(self._choices[index])
        delta = choice.pop("delta", {})
        if self._attempt.url != CHAT:
            return {"text": ""} | choice
        message = {"role": "assistant", "content": ""} | delta
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [_whole_call(calls[place]) for place in sorted(calls)]
        if (calls or "function_call" in message) and not message["content"]:
            message["content"] = None
        return choice | {"message": message}


def checked(attempt: Attempt, response: Object) -> Answer:
    """A whole response, if it is one, under the queue's name for the model."""
    named = response | {"model": attempt.body.get("model")}
    if attempt.url == EMBEDDINGS:
        _check_embeddings(attempt, response.get("data") or [])
        return Answer(named)
    reasons = [choice.get("finish_reason") for choice in response.get("choices") or ()]
    if not reasons or not all(reasons):
        raise PassingError("The server's reply ended before the answer did.")
    if any(reason in _BROKEN_OFF for reason in reasons):
        raise PassingError("The server broke the answer off.")
    for choice in response["choices"]:
        _mend_logprobs(choice.get("logprobs") or {}, echo=bool(attempt.body.get("echo")))
    return Answer(responses.head(attempt) | named)


def first_text(response: Object) -> str:
    choice = (response.get("choices") or [{}])[0]
    return str((choice.get("message") or {}).get("content") or choice.get("text") or "")


def _piece(chunk: Object, choice: Object) -> Piece:
    delta, token_ids = choice.get("delta") or {}, choice.get("token_ids")
    text = delta.get("content") or choice.get("text") or ""
    if not isinstance(text, str) or not all(map(_is_token_id, token_ids or ())):
        raise PassingError("The server's reply does not have OpenAI's shape.")
    is_parsed = any(value for key, value in delta.items() if key not in ("role", "content"))
    return Piece(
        text,
        None if is_parsed or (text and token_ids is None) else tuple(token_ids or ()),
        chunk.get("prompt_token_ids") or choice.get("prompt_token_ids"),
        bool(choice.get("finish_reason")),
    )


def _merge(whole: Object, part: Object) -> None:
    for key, value in part.items():
        if value is None or key in _NOT_KEPT:
            continue
        if key == "tool_calls":
            _merge_calls(whole.setdefault(key, {}), value)
        elif isinstance(value, str):
            if key in _STREAMED:
                whole.setdefault(key, _Fragments()).append(value)
            elif value:
                whole[key] = value
        elif isinstance(value, dict):
            _merge(whole.setdefault(key, {}), value)
        elif isinstance(value, list):
            whole.setdefault(key, []).extend(value)
        else:
            whole[key] = value


def _merge_calls(calls: dict[int, Object], parts: list[Object]) -> None:
    for part in parts:
        # Where a server gives no index, an id opens the next call.
        place = part.get("index", len(calls) if part.get("id") else len(calls) - 1)
        _merge(calls.setdefault(place, {}), part)


def _joined(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _joined(item) for key, item in value.items()}
    return "".join(value) if isinstance(value, _Fragments) else value


def _whole_call(call: Object) -> Object:
    if "function" not in call:
        return call
    return {"type": "function"} | call | {"function": {"arguments": ""} | call["function"]}


def _check_embeddings(attempt: Attempt, data: list[Object]) -> None:
    if len(data) != len(parameters.prompts(attempt.body)):
        raise PassingError("The server's reply does not hold one embedding for each input.")
    if any(isinstance(row["embedding"], list) and None in row["embedding"] for row in data):
        raise PassingError("The server's embedding holds a number that is not finite.")


def _mend_logprobs(logprobs: Object, *, echo: bool) -> None:
    """An infinite logprob has become null by now, here or in the server."""
    for token in (*(logprobs.get("content") or ()), *(logprobs.get("refusal") or ())):
        for entry in (token, *(token.get("top_logprobs") or ())):
            entry["logprob"] = _finite(entry.get("logprob"))
    if figures := logprobs.get("token_logprobs"):
        # The first token of an echoed prompt rightly has none.
        figures[int(echo) :] = map(_finite, figures[int(echo) :])
    for likeliest in filter(None, logprobs.get("top_logprobs") or ()):
        likeliest.update({token: _finite(figure) for token, figure in likeliest.items()})


def _finite(logprob: float | None) -> float:
    return LOWEST_LOGPROB if logprob is None else logprob


def _is_token_id(token: object) -> bool:
    return type(token) is int and 0 <= token < 2**32
