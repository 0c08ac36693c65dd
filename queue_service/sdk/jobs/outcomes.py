"""Extract a row's answer from its batch result, or explain why it has none.

The service marks a request `succeeded` once the engine has replied. A row succeeds only if every
choice in that reply is a usable answer, in the form that the request asked for.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import orjson

from queue_service.base import strict_json, wording
from queue_service.protocol.finish_reasons import CALLED_TOOL, OUT_OF_TOKENS, STOPPED
from queue_service.sdk.jobs import schemas
from queue_service.sdk.jobs.errors import RowFailure
from queue_service.sdk.jobs.items import Item, body_of
from queue_service.sdk.jobs.rows.json_reading import DuplicateKeyError, reject_duplicate_keys

INVALID_OUTPUT = "invalid_output"

# A server with no reasoning parser leaves the reasoning in the text. Some prompts open the tag.
_THINK, _END_THINK = "<think>", "</think>"

_REASONING = ("reasoning", "reasoning_content", "reasoning_details")


class Reply(NamedTuple):
    """One choice, Response, embedding, score or ranking, in a common form."""

    text: str = ""
    finish_reason: str | None = None
    tool_calls: Sequence[Any] = ()
    refusal: str = ""
    has_reasoning: bool = False
    has_logprobs: bool = False
    data: Any = None
    """Audio, or what `kind` names."""
    kind: Literal["text", "embedding", "score", "ranking"] = "text"

    @property
    def content(self) -> Any:
        if self.data or self.kind != "text":
            return self.data
        return self.tool_calls if self.tool_calls and not self.text.strip() else self.text


class RowOutcome(NamedTuple):
    """A row's answer or failure.

    With several choices or inputs, `answer`, `finish_reason` and `tool_calls` are lists.
    """

    failure: RowFailure | None
    result: dict[str, Any] | None = None
    """The line of the batch's results, if the row was sent."""
    answer: Any = None
    is_truncated: bool = False
    finish_reason: Any = None
    tool_calls: Any = None


class BadAnswerError(Exception):
    """A reply is not a usable answer."""

    def __init__(self, message: str, code: str = INVALID_OUTPUT) -> None:
        super().__init__(message)
        self.code = code


def reported_failure(result: dict[str, Any]) -> RowFailure | None:
    """The failure that the service reported, if any."""
    response = result.get("response") or {}
    if not result.get("error") and response.get("status_code") == 200:
        return None
    error = result.get("error") or (response.get("body") or {}).get("error") or {}
    return RowFailure(str(error.get("code") or "failed"), str(error.get("message") or ""))


def check_result(
    result: dict[str, Any], item: Item, convert: Callable[[Any], Any] | None = None
) -> RowOutcome:
    """Check a row's result. A row that fails a check keeps its raw text as its answer.

    `convert` is a last check of each answer that is not a tool call, and may change it.
    """
    if failure := reported_failure(result):
        return RowOutcome(failure, result)
    if not (replies := replies_in(result["response"]["body"])):
        return RowOutcome(RowFailure("empty_answer", "The reply holds no answer."), result)
    body = body_of(orjson.loads(item.request))
    answers: list[Any] = []
    try:
        for reply in replies:
            answer = checked_answer(reply, body, item.schema)
            answers.append(convert(answer) if convert and not reply.tool_calls else answer)
    except BadAnswerError as error:
        which = f"Answer {len(answers) + 1} of {len(replies)}: " if len(replies) > 1 else ""
        failure = RowFailure(error.code, f"{which}{error}")
        answers = [reply.content for reply in replies]
    return RowOutcome(
        failure,
        result,
        _one_or_all(answers),
        any(map(_is_truncated, replies)),
        _one_or_all([reply.finish_reason for reply in replies]),
        _one_or_all([reply.tool_calls or None for reply in replies]),
    )


def _one_or_all(values: list[Any]) -> Any:
    return values if len(values) > 1 and values.count(None) < len(values) else values[0]


def _is_truncated(reply: Reply) -> bool:
    return (reply.finish_reason or "").lower() in OUT_OF_TOKENS


def checked_answer(reply: Reply, body: dict[str, Any], schema: bytes | None) -> Any:
    """The answer in a reply to this request body. Raises `BadAnswerError` if there is none."""
    if reply.kind != "text":
        return _checked_numbers(reply)
    _check_finish_reason(reply)
    _check_tool_calls(reply, body)
    if reply.tool_calls or reply.data:
        # Text that accompanies a tool call may be only a comment, and need not fit the schema.
        with suppress(BadAnswerError):
            return _parsed(reply, reply.text, schema, "The answer") if schema else reply.content
        return reply.content
    _check_has_text(reply)
    if schema is not None:
        return _parsed(reply, reply.text, schema, "The answer")
    _check_constraints(reply, body.get("structured_outputs") or {})
    return reply.text


def _checked_numbers(reply: Reply) -> Any:
    """The service stores NaN and infinity as null."""
    numbers = [reply.data] if reply.kind == "score" else reply.data
    if reply.kind == "ranking":
        numbers = [result.get("relevance_score") for result in reply.data]
    if not numbers or (isinstance(numbers, list) and None in numbers):
        raise BadAnswerError(f"The {reply.kind} is empty, or holds a value that is not a number.")
    return reply.data


def _check_finish_reason(reply: Reply) -> None:
    reason = (reply.finish_reason or "stop").lower()
    if reply.refusal:
        raise BadAnswerError(f"The model refused: {reply.refusal}", "refusal")
    if reason in ("content_filter", "refusal"):
        raise BadAnswerError(f"The server withheld the answer or a part of it ({reason}).", reason)
    if reason not in (*STOPPED, *OUT_OF_TOKENS, *CALLED_TOOL):
        message = f"The server ended the answer with {wording.quoted(reply.finish_reason)}."
        raise BadAnswerError(message, "incomplete_answer")
    if reason in CALLED_TOOL and not reply.tool_calls:
        message = "The server says that the model called a tool, but sent no call."
        raise BadAnswerError(message, "incomplete_answer")


def _check_has_text(reply: Reply) -> None:
    _, closed, rest = reply.text.partition(_END_THINK)
    is_thinking = not rest.strip() if closed else reply.text.lstrip().startswith(_THINK)
    # A request that scores text wants the logprobs, whatever token comes with them.
    if not is_thinking and (reply.text.strip() or (reply.has_logprobs and reply.text)):
        return
    cause = "The answer is empty."
    if reply.has_reasoning or is_thinking:
        cause = "The model wrote only reasoning, and no answer."
    raise BadAnswerError(
        cause + (" Raise max_tokens." if _is_truncated(reply) else ""), "empty_answer"
    )


def _check_constraints(reply: Reply, constraints: dict[str, Any]) -> None:
    """Check vLLM's non-JSON constraints, which a truncated answer may not meet."""
    if isinstance(choices := constraints.get("choice"), list):
        if reply.text not in choices:
            advice = " Raise max_tokens." if _is_truncated(reply) else ""
            raise BadAnswerError(f"The answer is not one of the allowed choices.{advice}")
    elif _is_truncated(reply) and (constraints.get("regex") or constraints.get("grammar")):
        raise BadAnswerError("The answer was cut short before its pattern ended. Raise max_tokens.")


def _check_tool_calls(reply: Reply, body: dict[str, Any]) -> None:
    choice = body.get("tool_choice") or body.get("function_call")
    named = schemas.function_of(choice).get("name")
    if not reply.tool_calls:
        if named or choice == "required":
            advice = " Raise max_tokens." if _is_truncated(reply) else ""
            raise BadAnswerError(f"The request requires a tool call, and there is none.{advice}")
        return
    offered = {} if choice == "none" else schemas.of_tools(body)
    for call in map(schemas.function_of, reply.tool_calls):
        name = str(call.get("name") or "")
        if name not in offered or (named and name != named):
            raise BadAnswerError(
                f"The model called {wording.quoted(name)}, which the request does not allow."
            )
        if "input" in call:
            continue  # A custom tool takes any text.
        arguments = call.get("arguments") or ""
        text = arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()
        # Some servers send no arguments to a tool that takes none.
        text = text if text.strip() or _is_truncated(reply) else "{}"
        what = f"The call to {wording.quoted(name)}"
        if not isinstance(_parsed(reply, text, offered[name], what), dict):
            raise BadAnswerError(f"{what} has arguments that are not a JSON object.")


def _parsed(reply: Reply, text: str, schema: bytes, what: str) -> Any:
    cut_short = f"{what} was cut short before its JSON ended. Raise max_tokens."
    try:
        value = strict_json.loads(text.encode())
    except strict_json.NotJsonError as error:
        cause = str(error).removeprefix("Not JSON: ")
        message = cut_short if _is_truncated(reply) else f"{what} is not JSON: {cause}"
        raise BadAnswerError(message) from None
    # A number is the only JSON value that still parses when truncated.
    if _is_truncated(reply) and type(value) in (int, float):
        raise BadAnswerError(cut_short)
    if problem := strict_json.find_problem({"answer": value}):
        raise BadAnswerError(f"{what} is not strict JSON: {problem}")
    try:
        json.loads(text.encode(), object_pairs_hook=reject_duplicate_keys)
    except DuplicateKeyError as error:
        raise BadAnswerError(f"{what} has the key {wording.quoted(error.key)} twice.") from None
    if mismatch := schemas.validation_error(value, schema):
        raise BadAnswerError(f"{what} doesn't fit the schema: {mismatch}")
    return value


def replies_in(body: dict[str, Any]) -> list[Reply]:
    if "choices" in body:
        return [_of_choice(choice) for choice in _objects(body["choices"])]
    if "output" in body:
        return [_of_response(body)]
    if "results" in body:
        return [Reply(data=_objects(body["results"]), kind="ranking")]
    return [
        Reply(data=item["score"], kind="score")
        if "score" in item
        else Reply(data=item.get("embedding"), kind="embedding")
        for item in _objects(body.get("data"))
    ]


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
    """Keep only the objects in a list, so that a malformed reply can't stop the output."""
    return [each for each in values if isinstance(each, dict)] if isinstance(values, list) else []


def _joined(parts: list[dict[str, Any]], key: str) -> str:
    return "".join(part[key] for part in parts if isinstance(part.get(key), str))
