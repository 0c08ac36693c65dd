"""A Responses body becomes a chat body or is refused by name, and any answer becomes a Response."""

import random
from datetime import UTC, datetime

import orjson
import pytest
from openai.types.responses import Response, ResponseItem, ResponseStreamEvent
from pydantic import TypeAdapter

from queue_service.acceptance.rules import Arrival, accept
from queue_service.protocol import bodies, ids
from queue_service.protocol.envelope import RefusedError
from queue_service.protocol.responses import from_chat, input_items, to_chat
from queue_service.protocol.responses.events import ResponseEvents
from queue_service.settings import parse_settings
from tests.support.service import simulated

ID = ids.from_key("default", "any")
HOOK = "https://example.com/hook"
SETTINGS = parse_settings(
    {
        "models": [simulated()],
        "media_hosts": ["cdn.example.com"],
        "tenants": {"default": {"webhook": HOOK}},
    }
)
WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}, "strict": True}
CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
TURNS = [
    {"role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]},
    {
        "role": "user",
        "content": [
            {"type": "input_text", "text": "Here?"},
            {"type": "input_image", "image_url": "https://cdn.example.com/a.png", "detail": "low"},
        ],
    },
    {"type": "reasoning", "id": "rs_1", "summary": []},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
    {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": "{}"},
    {"type": "function_call", "call_id": "c2", "name": "weather", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c1", "output": "Rain"},
    {
        "type": "function_call_output",
        "call_id": "c2",
        "output": [{"type": "input_text", "text": "Sun"}],
    },
]


def accepted(body, batch_id=None, **options):
    arrival = Arrival("default", datetime.now(UTC), ID, batch_id=batch_id)
    return accept({"url": bodies.RESPONSES, "body": body} | options, arrival, SETTINGS)


def chat_of(**body):
    chat = to_chat.to_chat(orjson.loads(accepted(body).body))
    bodies.ChatBody.model_validate(chat)
    return chat


def with_part(part, role="user"):
    return {"input": [{"role": role, "content": [part]}]}


def test_a_conversation_with_images_and_calls_becomes_chat_messages():
    image = {"url": "https://cdn.example.com/a.png", "detail": "low"}
    assert chat_of(input=TURNS, instructions="Help.")["messages"] == [
        {"role": "system", "content": "Help.\n\nBe brief."},
        {
            "role": "user",
            "content": [
                {"type": "text", "text": "Here?"},
                {"type": "image_url", "image_url": image},
            ],
        },
        {"role": "assistant", "content": "Wait.", "tool_calls": [CALL, CALL | {"id": "c2"}]},
        {"role": "tool", "tool_call_id": "c1", "content": "Rain"},
        {"role": "tool", "tool_call_id": "c2", "content": "Sun"},
    ]
    TypeAdapter(list[ResponseItem]).validate_python(input_items.input_items(ID, {"input": TURNS}))


def test_parameters_take_their_chat_names_and_the_queues_own_stay_behind():
    schema = {"name": "city", "schema": {"type": "object"}, "strict": True}
    chat = chat_of(
        input="Hi",
        max_output_tokens=9.0,
        temperature=0,
        seed=3,
        tools=[WEATHER],
        tool_choice={"type": "function", "name": "weather"},
        text={"format": {"type": "json_schema"} | schema},
        reasoning={"effort": "low", "summary": "auto"},
        include=["message.output_text.logprobs"],
        metadata={"a": "b"},
        store=False,
        background=True,
    )
    function = {"name": "weather", "parameters": {"type": "object"}, "strict": True}
    assert chat == {
        "model": "chat",
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 9,
        "temperature": 0,
        "seed": 3,
        "tools": [{"type": "function", "function": function}],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "response_format": {"type": "json_schema", "json_schema": schema},
        "reasoning_effort": "low",
        "logprobs": True,
    }


def test_allowed_tools_are_the_only_ones_that_the_engine_sees():
    choice = {
        "type": "allowed_tools",
        "mode": "required",
        "tools": [{"type": "function", "name": "b"}],
    }
    chat = chat_of(input="Hi", tools=[WEATHER, WEATHER | {"name": "b"}], tool_choice=choice)
    assert [tool["function"]["name"] for tool in chat["tools"]] == ["b"]
    assert chat["tool_choice"] == "required"


ELSEWHERE = {"type": "input_image", "image_url": "https://elsewhere.example/a.png"}
TEXT = {"type": "input_text", "text": "a"}


@pytest.mark.parametrize(
    ("changes", "param", "words"),
    [
        ({"tools": [{"type": "web_search"}]}, "body.tools[0]", "hosts no tools"),
        ({"tool_choice": {"type": "mcp"}}, "body.tool_choice", "must be function"),
        ({"tool_choice": {"type": "function", "name": "x"}}, "body", "not in `tools`"),
        ({"conversation": "conv_1"}, "body.conversation", "not supported"),
        ({"prompt": {"id": "pmpt_1"}}, "body.prompt", "not supported"),
        ({"previous_response_id": "resp_1"}, "body.previous_response_id", "only POST"),
        ({"truncation": "auto"}, "body.truncation", "'disabled'"),
        ({"include": ["file_search_call.results"]}, "body.include[0]", "should be"),
        ({"max_tokens": 5}, "body", "max_output_tokens"),
        ({"metadata": {"a": 1}}, "body.metadata.a", "string"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "body", "can't replace"),
        (
            {"text": {"format": {"type": "json_schema", "name": "a"}}},
            "body.text.format.schema",
            "req",
        ),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "body.input[0]", "must be message"),
        ({"input": [{"type": "reasoning"}]}, "body", "nothing but reasoning"),
        (with_part({"type": "input_file", "file_id": "f"}), "body.input[0].content[0]", "must be"),
        (
            with_part({"type": "input_image", "file_id": "f"}),
            "body.input[0].content[0].file_id",
            "URL",
        ),
        (with_part(ELSEWHERE, "assistant"), "body.input[0]", "only a user's"),
        (with_part(ELSEWHERE), "input", "media_hosts"),
        ({"input": [TURNS[-1] | {"output": [ELSEWHERE]}]}, "input", "media_hosts"),
        ({"input": [{"role": "user", "content": "a"}] * 10_001}, "body.input", "10000"),
        ({"input": [TURNS[-1] | {"output": [TEXT] * 5001}] * 2}, "body.input", "10,002 content"),
    ],
)
def test_what_chat_cant_honour_is_refused_by_name(changes, param, words):
    with pytest.raises(RefusedError, match=words) as refused:
        accepted({"input": "Hi"} | changes)
    assert (refused.value.param, refused.value.http_status) == (param, 400)


def test_a_key_that_the_media_guard_did_not_read_never_reaches_the_engine():
    smuggling = TEXT | {"image_url": ELSEWHERE["image_url"]}
    chat = chat_of(input=[{"role": "user", "content": [smuggling, smuggling]}])
    assert b"elsewhere" not in orjson.dumps(chat)


def test_only_a_background_response_outside_a_batch_gets_the_tenants_webhook_and_a_window():
    body = {"input": "Hi", "background": True, "background_options": {"completion_window": "2h"}}
    requests = [
        accepted(body),
        accepted(body, webhook=f"{HOOK}/own", expires_in=5),
        accepted(body, batch_id=ids.fresh_batch()),
        accepted(body | {"background": False}),
    ]
    assert [(r.is_background, r.webhook, r.expires_in) for r in requests] == [
        (True, HOOK, 7200),
        (True, f"{HOOK}/own", 5),
        (False, None, None),
        (False, None, None),
    ]


def response_to(message, reason="stop", **choice):
    chat = {"choices": [{"message": message, "finish_reason": reason} | choice]}
    return from_chat.from_chat(ID, {"model": "chat", "tools": [WEATHER]}, chat)


def told(response, pieces):
    events = ResponseEvents(ID)
    sent = [*events.of_creation(response, is_background=True), *events.of_start(response)]
    for piece in pieces:
        sent += events.of_text(piece)
    return [*sent, *events.of_end(response)]


@pytest.mark.parametrize(
    ("message", "reason", "kinds", "state"),
    [
        ({"content": "Hi"}, "stop", ["message"], "completed"),
        ({"content": ""}, "stop", ["message"], "completed"),
        ({"content": None, "refusal": "No."}, "content_filter", ["message"], "incomplete"),
        ({"content": None, "reasoning": "Hm"}, "length", ["reasoning"], "incomplete"),
        (
            {"content": "Wait", "reasoning_content": "Hm", "tool_calls": [CALL, {"function": {}}]},
            "tool_calls",
            ["reasoning", "message", "function_call", "function_call"],
            "completed",
        ),
        (["not", "a", "message"], "stop", ["message"], "completed"),
    ],
)
def test_any_chat_answer_gives_a_valid_response_and_valid_events(message, reason, kinds, state):
    response = response_to(message, reason)
    summary = from_chat.summary(response)
    parsed = Response.model_validate(response)
    assert ([item.type for item in parsed.output], parsed.status) == (kinds, state)
    assert summary["finish_reason"] == reason
    events = TypeAdapter(list[ResponseStreamEvent]).validate_python(
        told(response, [summary["text"] or ""])
    )
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert sorted(done) == sorted(item.id for item in parsed.output)


def test_logprobs_come_with_the_text():
    token = {"token": "é", "logprob": -0.5, "bytes": None}
    logprobs = {"content": [token | {"top_logprobs": [token]}]}
    response = Response.model_validate(response_to({"content": "é"}, logprobs=logprobs))
    [figure] = response.output[0].content[0].logprobs
    assert (figure.bytes, figure.top_logprobs[0].logprob) == ([195, 169], -0.5)


def test_a_text_gives_the_same_consecutive_events_however_it_was_cut():
    chance = random.Random(1)
    for _ in range(300):
        words = chance.choices(["a", "word ", " ", "\n", "x" * 17, "語", "😀", "é\0"], k=12)
        text = "".join(words)
        response = response_to({"content": text})
        cuts = sorted(chance.choices(range(len(text)), k=6))
        events = told(response, [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)])
        assert events == told(response, [text])
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert "".join(event.get("delta", "") for event in events) == text
