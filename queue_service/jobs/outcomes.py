"""What became of a row: its answer out of a batch's result, or why it has none."""

from typing import Any, NamedTuple

from queue_service import strict_json
from queue_service.jobs import schemas
from queue_service.jobs.errors import Fault

INVALID_OUTPUT = "invalid_output"


class Outcome(NamedTuple):
    fault: Fault | None
    result: dict[str, Any] | None = None
    """The line of the batch's results, if the row was sent."""
    answer: Any = None
    is_cut: bool = False


class _Reply(NamedTuple):
    content: Any
    is_cut: bool = False
    is_tool_call: bool = False


def fault_of(result: dict[str, Any]) -> Fault | None:
    response = result.get("response") or {}
    if not result.get("error") and response.get("status_code") == 200:
        return None
    error = result.get("error") or (response.get("body") or {}).get("error") or {}
    return Fault(str(error.get("code") or "failed"), str(error.get("message") or ""))


def judge(result: dict[str, Any], schema: bytes | None) -> Outcome:
    """Several choices or vectors give a list. An answer that doesn't fit is kept as raw text."""
    if fault := fault_of(result):
        return Outcome(fault, result)
    replies = _replies(result["response"]["body"])
    answers = [reply.content for reply in replies]
    if schema is not None:
        try:
            answers = [_parsed(reply, schema) for reply in replies]
        except ValueError as error:
            fault = Fault(INVALID_OUTPUT, str(error))
    answer = answers[0] if len(answers) == 1 else answers
    return Outcome(fault, result, answer, any(reply.is_cut for reply in replies))


def _replies(body: dict[str, Any]) -> list[_Reply]:
    if "choices" in body:
        return [_of_choice(choice) for choice in body["choices"]]
    if "output" in body:
        return [_of_response(body)]
    return [_Reply(item.get("embedding")) for item in body.get("data", ())]


def _of_choice(choice: dict[str, Any]) -> _Reply:
    message = choice.get("message") or {"content": choice.get("text")}
    if message.get("tool_calls") and not (message.get("content") or "").strip():
        return _Reply(message["tool_calls"], is_tool_call=True)
    text = message.get("content") or message.get("refusal") or ""
    return _Reply(text, choice.get("finish_reason") == "length")


def _of_response(body: dict[str, Any]) -> _Reply:
    messages = (item for item in body["output"] if item.get("type") == "message")
    parts = (part for message in messages for part in message["content"])
    text = "".join(part.get("text") or part.get("refusal") or "" for part in parts)
    calls = [item for item in body["output"] if item.get("type") == "function_call"]
    if calls and not text.strip():
        return _Reply(calls, is_tool_call=True)
    return _Reply(text, body.get("status") == "incomplete")


def _parsed(reply: _Reply, schema: bytes) -> Any:
    if reply.is_tool_call or not isinstance(reply.content, str):
        return reply.content
    cut_short = "The answer was cut short before its JSON ended. Raise max_tokens."
    try:
        answer = strict_json.loads(reply.content.encode())
    except strict_json.NotJsonError as error:
        cause = str(error).removeprefix("Not JSON: ")
        raise ValueError(
            cut_short if reply.is_cut else f"The answer is not JSON: {cause}"
        ) from None
    # Of all JSON, only a number still parses when its end is missing.
    if reply.is_cut and type(answer) in (int, float):
        raise ValueError(cut_short)
    if flaw := strict_json.find_flaw({"answer": answer}):
        raise ValueError(f"The answer is not strict JSON: {flaw}")
    if complaint := schemas.misfit(answer, schema):
        raise ValueError(f"The answer doesn't fit the schema: {complaint}")
    return answer
