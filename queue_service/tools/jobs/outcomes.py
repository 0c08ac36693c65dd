"""What became of a row: its answer out of a batch's result, or why it has none.

The service calls a request `succeeded` when the engine has replied. A row succeeds only if every
choice of that reply is an answer, in the form that the request asked for.
"""

import json
from contextlib import suppress
from typing import Any, NamedTuple

import orjson

from queue_service.base import strict_json, wording
from queue_service.protocol.finish_reasons import CALLED_TOOL, OUT_OF_TOKENS, STOPPED
from queue_service.tools.jobs import schemas
from queue_service.tools.jobs.errors import Fault
from queue_service.tools.jobs.items import Item, body_of
from queue_service.tools.jobs.replies import Reply, replies_in
from queue_service.tools.jobs.rows.json_stream import RepeatedKeyError, without_repeats

INVALID_OUTPUT = "invalid_output"

# A server with no reasoning parser leaves the reasoning in the text. Some prompts open the tag.
_THINK, _END_THINK = "<think>", "</think>"


class Outcome(NamedTuple):
    """With several choices or inputs, `answer`, `finish_reason` and `tool_calls` are lists."""

    fault: Fault | None
    result: dict[str, Any] | None = None
    """The line of the batch's results, if the row was sent."""
    answer: Any = None
    is_cut: bool = False
    finish_reason: Any = None
    tool_calls: Any = None


class _UnusableError(Exception):
    def __init__(self, message: str, code: str = INVALID_OUTPUT) -> None:
        super().__init__(message)
        self.code = code


def fault_of(result: dict[str, Any]) -> Fault | None:
    """The failure that the service itself reports."""
    response = result.get("response") or {}
    if not result.get("error") and response.get("status_code") == 200:
        return None
    error = result.get("error") or (response.get("body") or {}).get("error") or {}
    return Fault(str(error.get("code") or "failed"), str(error.get("message") or ""))


def judge(result: dict[str, Any], item: Item) -> Outcome:
    """A row that fails here keeps its raw text as its answer."""
    if fault := fault_of(result):
        return Outcome(fault, result)
    if not (replies := replies_in(result["response"]["body"])):
        return Outcome(Fault("empty_answer", "The reply holds no answer."), result)
    asked = body_of(orjson.loads(item.request))
    answers: list[Any] = []
    try:
        for reply in replies:
            answers.append(_answer(reply, asked, item.schema))
    except _UnusableError as error:
        which = f"Answer {len(answers) + 1} of {len(replies)}: " if len(replies) > 1 else ""
        fault = Fault(error.code, f"{which}{error}")
        answers = [reply.content for reply in replies]
    return Outcome(
        fault,
        result,
        _one_or_all(answers),
        any(map(_is_cut, replies)),
        _one_or_all([reply.finish_reason for reply in replies]),
        _one_or_all([reply.tool_calls or None for reply in replies]),
    )


def _one_or_all(values: list[Any]) -> Any:
    return values if len(values) > 1 and values.count(None) < len(values) else values[0]


def _is_cut(reply: Reply) -> bool:
    return (reply.finish_reason or "").lower() in OUT_OF_TOKENS


def _answer(reply: Reply, asked: dict[str, Any], schema: bytes | None) -> Any:
    if reply.is_embedding:
        return _checked_vector(reply.data)
    _check_ending(reply)
    _check_tool_calls(reply, asked)
    if reply.tool_calls or reply.data:
        # Text beside a call may be only a remark on it.
        with suppress(_UnusableError):
            return _parsed(reply, reply.text, schema, "The answer") if schema else reply.content
        return reply.content
    _check_has_text(reply)
    if schema is not None:
        return _parsed(reply, reply.text, schema, "The answer")
    _check_constraints(reply, asked.get("structured_outputs") or {})
    return reply.text


def _checked_vector(vector: Any) -> Any:
    """The service stores NaN and infinity as null."""
    if not vector or (isinstance(vector, list) and None in vector):
        raise _UnusableError("The embedding is empty, or holds a value that is not a number.")
    return vector


def _check_ending(reply: Reply) -> None:
    reason = (reply.finish_reason or "stop").lower()
    if reply.refusal:
        raise _UnusableError(f"The model refused: {reply.refusal}", "refusal")
    if reason in ("content_filter", "refusal"):
        raise _UnusableError(f"The server withheld the answer or a part of it ({reason}).", reason)
    if reason not in (*STOPPED, *OUT_OF_TOKENS, *CALLED_TOOL):
        message = f"The server ended the answer with {wording.quoted(reply.finish_reason)}."
        raise _UnusableError(message, "incomplete_answer")
    if reason in CALLED_TOOL and not reply.tool_calls:
        message = "The server says that the model called a tool, but sent no call."
        raise _UnusableError(message, "incomplete_answer")


def _check_has_text(reply: Reply) -> None:
    _, closed, rest = reply.text.partition(_END_THINK)
    is_thinking = not rest.strip() if closed else reply.text.lstrip().startswith(_THINK)
    # A request that scores text wants the logprobs, whatever token comes with them.
    if not is_thinking and (reply.text.strip() or (reply.has_logprobs and reply.text)):
        return
    cause = "The answer is empty."
    if reply.has_reasoning or is_thinking:
        cause = "The model wrote only reasoning, and no answer."
    raise _UnusableError(cause + (" Raise max_tokens." if _is_cut(reply) else ""), "empty_answer")


def _check_constraints(reply: Reply, constraints: dict[str, Any]) -> None:
    """vLLM's constraints other than JSON. An engine that is stopped early can't keep to them."""
    if isinstance(choices := constraints.get("choice"), list):
        if reply.text not in choices:
            advice = " Raise max_tokens." if _is_cut(reply) else ""
            raise _UnusableError(f"The answer is none of the choices.{advice}")
    elif _is_cut(reply) and (constraints.get("regex") or constraints.get("grammar")):
        raise _UnusableError("The answer was cut short before its pattern ended. Raise max_tokens.")


def _check_tool_calls(reply: Reply, asked: dict[str, Any]) -> None:
    choice = asked.get("tool_choice") or asked.get("function_call")
    named = schemas.function_of(choice).get("name")
    if not reply.tool_calls:
        if named or choice == "required":
            advice = " Raise max_tokens." if _is_cut(reply) else ""
            raise _UnusableError(f"The request requires a tool call, and there is none.{advice}")
        return
    offered = {} if choice == "none" else schemas.of_tools(asked)
    for call in map(schemas.function_of, reply.tool_calls):
        name = str(call.get("name") or "")
        if name not in offered or (named and name != named):
            raise _UnusableError(
                f"The model called {wording.quoted(name)}, which the request does not allow."
            )
        if "input" in call:
            continue  # A custom tool takes any text.
        arguments = call.get("arguments") or ""
        text = arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()
        # Some servers send no arguments to a tool that takes none.
        text = text if text.strip() or _is_cut(reply) else "{}"
        what = f"The call to {wording.quoted(name)}"
        if not isinstance(_parsed(reply, text, offered[name], what), dict):
            raise _UnusableError(f"{what} has arguments that are not a JSON object.")


def _parsed(reply: Reply, text: str, schema: bytes, what: str) -> Any:
    cut_short = f"{what} was cut short before its JSON ended. Raise max_tokens."
    try:
        value = strict_json.loads(text.encode())
    except strict_json.NotJsonError as error:
        cause = str(error).removeprefix("Not JSON: ")
        message = cut_short if _is_cut(reply) else f"{what} is not JSON: {cause}"
        raise _UnusableError(message) from None
    # Of all JSON, only a number still parses when its end is missing.
    if _is_cut(reply) and type(value) in (int, float):
        raise _UnusableError(cut_short)
    if flaw := strict_json.find_flaw({"answer": value}):
        raise _UnusableError(f"{what} is not strict JSON: {flaw}")
    try:
        json.loads(text.encode(), object_pairs_hook=without_repeats)
    except RepeatedKeyError as error:
        raise _UnusableError(f"{what} has the key {wording.quoted(error.key)} twice.") from None
    if complaint := schemas.misfit(value, schema):
        raise _UnusableError(f"{what} doesn't fit the schema: {complaint}")
    return value
