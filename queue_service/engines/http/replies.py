"""Check that a server's complete reply answers the request, and convert it to OpenAI's format."""

import base64
from typing import Any

import orjson

from queue_service.engines import parameters, responses, scores
from queue_service.engines.protocol import Answer, Attempt, BadRequestError, TransientError
from queue_service.protocol import scoring
from queue_service.protocol.bodies import CHAT, EMBEDDINGS, RERANK, SCORING
from queue_service.protocol.body_fields import Object

# OpenAI's logprob for a token that is too unlikely to have one.
LOWEST_LOGPROB = -9999.0

_ABORT_REASONS = ("abort", "error", "cancelled", "insufficient_system_resource")
# The message field that receives the text of each type of content part.
_PART_FIELDS = {
    **dict.fromkeys(("text", "output_text"), "content"),
    **dict.fromkeys(("thinking", "reasoning"), "reasoning"),
    "refusal": "refusal",
}
_FLOAT_BYTES = 4


def validate(attempt: Attempt, response: Object) -> Answer:
    """Return the response under the service's name for the model. Raise if it is incomplete."""
    named = response | {"model": attempt.body.get("model")}
    if attempt.url == EMBEDDINGS:
        return Answer(named | {"data": _embeddings(attempt, response.get("data") or [])})
    if attempt.url in SCORING:
        return Answer(named | scores.response(attempt, _scores(attempt, response).items()))
    choices = response.get("choices") or []
    if not choices or not all(choice.get("finish_reason") for choice in choices):
        raise TransientError("The server's reply ended before the answer did.")
    if any(each["finish_reason"] in _ABORT_REASONS or each.get("error") for each in choices):
        raise TransientError("The server aborted the answer.")
    prompts = 1 if attempt.url == CHAT else len(parameters.prompts(attempt.body))
    choices = _in_order(choices, prompts * (attempt.body.get("n") or 1), "choices")
    for choice in choices:
        if attempt.url == CHAT:
            choice["message"] = normalize(choice["message"])
        if not isinstance(_text(choice), str):
            raise TransientError("The server's reply is not in OpenAI's format.")
        _fix_logprobs(choice.get("logprobs") or {}, echo=bool(attempt.body.get("echo")))
    return Answer(responses.common_fields(attempt) | named | {"choices": choices})


def first_text(response: Object) -> str:
    return str(_text((response.get("choices") or [{}])[0]))


def normalize(message: Object) -> Object:
    """Convert the `content` and tool arguments of a message or delta to strings, as in OpenAI's.

    Content parts without text, such as images, are kept under `content_parts`.
    """
    for call in message.get("tool_calls") or ():
        if isinstance((function := call.get("function") or {}).get("arguments"), dict):
            function["arguments"] = orjson.dumps(function["arguments"]).decode()
    if not isinstance(parts := message.get("content"), list | dict):
        return message
    plain: Object = message | {"content": None}
    for part in parts if isinstance(parts, list) else [parts]:
        if field := "content" if isinstance(part, str) else _PART_FIELDS.get(_part_type(part)):
            plain[field] = (plain.get(field) or "") + _part_text(part)
        else:
            plain.setdefault("content_parts", []).append(part)
    return plain


def _part_type(part: Object) -> str:
    """Some servers omit the type of a text part."""
    return str(part.get("type", "text") if "text" in part else part["type"])


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, list):
        return "".join(map(_part_text, part))
    return _part_text(part.get("text") or part.get(part["type"]) or part.get("summary") or "")


def _text(choice: Object) -> Any:
    return (choice.get("message") or {}).get("content") or choice.get("text") or ""


def _in_order(items: list[Object], expected: int, kind: str) -> list[Object]:
    """Sort items by index, and check their number. Some servers omit index 0, or use it for all."""
    if len(items) != expected:
        raise TransientError(f"Expected {expected} {kind}, but the server returned {len(items)}.")
    indexes = [item.get("index") or 0 for item in items]
    if any(indexes) and sorted(indexes) != list(range(expected)):
        raise TransientError(f"The server's {kind} are not numbered from 0 to {expected - 1}.")
    in_order = sorted(items, key=lambda item: item.get("index") or 0)
    return [item | {"index": index} for index, item in enumerate(in_order)]


def _embeddings(attempt: Attempt, data: list[Object]) -> list[Object]:
    rows = _in_order(data, len(parameters.prompts(attempt.body)), "embeddings")
    for vector in (row["embedding"] for row in rows):
        if not vector or (isinstance(vector, list) and None in vector):
            raise TransientError("The server's embedding is empty, or holds an infinity or NaN.")
        if (requested := attempt.body.get("dimensions")) and requested != (
            actual := _length(vector)
        ):
            message = f"The server ignores `dimensions`: it returned {actual}, not {requested}."
            raise BadRequestError("unsupported_parameter", message)
    return rows


def _scores(attempt: Attempt, response: Object) -> dict[int, float]:
    """By the document's index. Some servers ignore `top_n`, and return them all."""
    count = len(scoring.sides(attempt.body)[1])
    if attempt.url == RERANK:
        results = response.get("results") or []
        found = {result["index"]: result["relevance_score"] for result in results}
        wanted = min(attempt.body.get("top_n") or count, count)
        is_numbered = all(type(index) is int and 0 <= index < count for index in found)
        if not (is_numbered and wanted <= len(found) == len(results)):
            raise TransientError(f"The server did not rank {wanted} of the {count} documents.")
    else:
        rows = _in_order(response.get("data") or [], count, "scores")
        found = {row["index"]: row["score"] for row in rows}
    if not all(type(score) in (int, float) for score in found.values()):
        raise TransientError("One of the server's scores is not a finite number.")
    return found


def _length(vector: str | list[float]) -> int:
    return len(base64.b64decode(vector)) // _FLOAT_BYTES if isinstance(vector, str) else len(vector)


def _fix_logprobs(logprobs: Object, *, echo: bool) -> None:
    """Replace null logprobs, which are infinities that this client or the server converted."""
    for token in (*(logprobs.get("content") or ()), *(logprobs.get("refusal") or ())):
        for entry in (token, *(token.get("top_logprobs") or ())):
            entry["logprob"] = _finite(entry.get("logprob"))
    if values := logprobs.get("token_logprobs"):
        # The first token of an echoed prompt has no logprob.
        values[int(echo) :] = map(_finite, values[int(echo) :])
    for likeliest in filter(None, logprobs.get("top_logprobs") or ()):
        likeliest.update({token: _finite(value) for token, value in likeliest.items()})


def _finite(logprob: float | None) -> float:
    return LOWEST_LOGPROB if logprob is None else logprob
