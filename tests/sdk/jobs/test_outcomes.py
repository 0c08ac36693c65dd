"""Which replies count as an answer."""

import json

import pytest

from queue_service.protocol.responses.from_chat import from_chat
from queue_service.sdk.jobs.items import Overrides, make_item
from queue_service.sdk.jobs.outcomes import check_result

PARAMETERS = {"type": "object", "properties": {"sku": {"type": "integer"}}, "required": ["sku"]}
FUNCTIONS = [{"name": "stock", "parameters": PARAMETERS}, {"name": "now"}]


def call(arguments, name="stock"):
    return {"id": "c", "type": "function", "function": {"name": name, "arguments": arguments}}


def choice(content=None, reason="stop", **message):
    return {"message": {"content": content, **message}, "finish_reason": reason}


def checked(reply, url="/v1/chat/completions", **asked):
    item = make_item(1, {"url": url, "body": asked}, Overrides())
    assert item.failure is None
    return check_result({"response": {"status_code": 200, "body": reply}}, item)


def as_chat(*choices, **asked):
    tools = [{"type": "function", "function": function} for function in FUNCTIONS]
    return checked({"choices": list(choices)}, tools=tools, **asked)


def as_second_choice(second):
    return as_chat(choice("Fine"), second, n=2)


def as_response(only):
    tools = [{"type": "function", **function} for function in FUNCTIONS]
    return checked(
        from_chat("req_" + "0" * 32, {}, {"choices": [only]}), "/v1/responses", tools=tools
    )


@pytest.mark.parametrize("through", [as_chat, as_second_choice, as_response])
@pytest.mark.parametrize(
    ("reply", "code", "words"),
    [
        (choice("Half of", "content_filter"), "content_filter", "withheld"),
        (choice("la la la", "repetition"), "incomplete_answer", "'repetition'"),
        (choice(refusal="I can't"), "refusal", "I can't"),
        (choice("", "length", reasoning="Hm"), "empty_answer", "only reasoning"),
        (choice("\n\n", reasoning_content="Hm"), "empty_answer", "only reasoning"),
        (choice("<think>Hm", "length"), "empty_answer", "Raise max_tokens"),
        (choice("Hm</think>\n"), "empty_answer", "only reasoning"),
        (choice(""), "empty_answer", "empty"),
        (choice("On it", "length", tool_calls=[call('{"sku":')]), "invalid_output", "cut short"),
        (choice(None, "length", tool_calls=[call("", "now")]), "invalid_output", "cut short"),
        (choice(tool_calls=[call('{"sku": 1}'), call("sku=1")]), "invalid_output", "not JSON"),
        (choice(tool_calls=[call('{"sku": "A"}')]), "invalid_output", "doesn't fit"),
        (choice(tool_calls=[call('{"sku": NaN}')]), "invalid_output", "finite"),
        (choice(tool_calls=[call('{"sku": 1, "sku": 2}')]), "invalid_output", "twice"),
        (choice(tool_calls=[call("[]", "now")]), "invalid_output", "not a JSON object"),
        (choice(tool_calls=[call("{}", "other")]), "invalid_output", "does not allow"),
    ],
)
def test_an_incomplete_answer_fails_with_its_cause(through, reply, code, words):
    failure = through(reply).failure
    assert (failure.code, words in failure.message) == (code, True)


@pytest.mark.parametrize("through", [as_chat, as_response])
def test_text_that_is_cut_and_text_beside_a_call_succeed(through):
    cut = through(choice("<think>Hm</think> Once upon", "length"))
    assert (cut.failure, cut.finish_reason, cut.is_truncated) == (None, "length", True)
    both = through(choice("On it", "tool_calls", tool_calls=[call('{"sku": 1}'), call("", "now")]))
    assert (both.failure, both.answer, both.finish_reason) == (None, "On it", "tool_calls")
    assert len(both.tool_calls) == 2


@pytest.mark.parametrize(
    ("reply", "asked", "code"),
    [
        (choice("On it", "tool_calls"), {}, "incomplete_answer"),
        (choice("No"), {"tool_choice": "required"}, "invalid_output"),
        (choice(function_call={"name": "stock", "arguments": "{"}), {}, "invalid_output"),
        (
            choice("posi", "length"),
            {"structured_outputs": {"choice": ["positive"]}},
            "invalid_output",
        ),
        (choice("12", "length"), {"structured_outputs": {"regex": r"\d{5}"}}, "invalid_output"),
        (choice("yes"), {"structured_outputs": {"choice": ["yes"]}}, None),
        (choice([{"type": "text", "text": "Hi"}], "eos"), {}, None),
        (choice(audio={"data": "UklG"}), {}, None),
    ],
)
def test_a_chat_answer_must_meet_the_requests_constraints(reply, asked, code):
    failure = as_chat(reply, **asked).failure
    assert (failure and failure.code) == code


def test_completions_and_embeddings_are_checked_too():
    texts = [{"text": "A", "finish_reason": "length"}, {"text": "", "finish_reason": "stop"}]
    outcome = checked({"choices": texts}, "/v1/completions")
    assert outcome.failure == ("empty_answer", "Answer 2 of 2: The answer is empty.")
    assert (outcome.answer, outcome.finish_reason) == (["A", ""], ["length", "stop"])
    for data, is_valid in (([[0.0, 1.0]], True), ([[0.5], [None]], False), ([], False)):
        outcome = checked({"data": [{"embedding": vector} for vector in data]}, "/v1/embeddings")
        assert (outcome.failure is None) == is_valid


@pytest.mark.parametrize("draft", [{}, {"$schema": "http://json-schema.org/draft-07/schema#"}])
@pytest.mark.parametrize(
    ("rule", "good", "bad"),
    [
        ({"format": "date"}, "2024-02-29", "2024-02-31"),
        ({"format": "date-time"}, "2024-02-29T10:00:00Z", "2024-02-29T25:00:00Z"),
        ({"format": "time"}, "10:00:00+01:00", "10:61:00Z"),
        ({"format": "duration"}, "P3D", "3 days"),
        ({"format": "email"}, "ann@example.com", "ann at example.com"),
        ({"format": "hostname"}, "example.com", "exa mple"),
        ({"format": "ipv4"}, "127.0.0.1", "127.0.0.256"),
        ({"format": "uri"}, "https://example.com/a", "example dot com"),
        ({"format": "uuid"}, "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ({"pattern": r"^\p{L}+$"}, "Zoë", "Zoë\n"),
    ],
)
def test_formats_and_patterns_are_checked(draft, rule, good, bad):
    form = {"type": "json_schema", "json_schema": {"name": "s", "schema": draft | rule}}
    failures = [as_chat(choice(json.dumps(x)), response_format=form).failure for x in (good, bad)]
    assert [failure and failure.code for failure in failures] == [None, "invalid_output"]
