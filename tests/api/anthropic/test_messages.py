"""Anthropic's Messages, through the official SDK and checked against its types."""

from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from queue_service.engines.protocol import BadRequestError, Delta
from tests.support.service import eventually

HELLO = {"model": "chat", "max_tokens": 5, "messages": [{"role": "user", "content": "Hello"}]}
WEATHER = {
    "name": "weather",
    "description": "The weather.",
    "input_schema": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}
CALL = {"id": "call_1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
USAGE = {
    "prompt_tokens": 30,
    "completion_tokens": 4,
    "prompt_tokens_details": {"cached_tokens": 16},
}


def checked(message):
    return Message.model_validate(message.to_dict())


def test_a_message_is_a_request_of_the_keys_tenant(service, sdk):
    message = checked(sdk.messages.create(**HELLO, system="Be brief.", metadata={"user_id": "u"}))
    [status] = service.client_with(sdk.api_key).list(metadata={"user_id": "u"})
    status = service.client_with(sdk.api_key).get(status.id).status()
    assert (message.content[0].text, message.stop_reason) == (status.text, "max_tokens")
    assert (message.id[4:], message.usage.output_tokens) == (status.id[4:], 5)
    counted = sdk.messages.count_tokens(
        model="chat", messages=HELLO["messages"], system="Be brief."
    )
    assert counted.input_tokens == status.usage["prompt_tokens"]
    assert sdk.beta.messages.create(**HELLO).content


def test_a_stop_sequence_a_schema_and_a_forced_tool(sdk):
    class Review(BaseModel):
        stars: int

    asked = HELLO | {"max_tokens": 50, "extra_body": {"temperature": 0}}
    word = sdk.messages.create(**asked).content[0].text.split()[2]
    stopped = checked(sdk.messages.create(**asked, stop_sequences=[word]))
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", word)
    assert isinstance(sdk.messages.parse(**asked, output_format=Review).parsed_output, Review)
    called = checked(sdk.messages.create(**asked, tools=[WEATHER], tool_choice={"type": "any"}))
    assert (called.stop_reason, list(called.content[0].input)) == ("tool_use", ["city"])


@pytest.mark.parametrize("failure", [{"is_error": True}, {"status": "failed"}])
def test_a_conversation_with_tools_and_images_becomes_a_chat(service, sdk, failure):
    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": "AA=="},
    }
    use = {"type": "tool_use", "id": "t1", "name": "weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "t1"} | failure
    messages = [
        {"role": "user", "content": "One"},
        {
            "role": "user",
            "content": [{"type": "text", "text": "Two", "cache_control": {"type": "ephemeral"}}],
        },
        {
            "role": "assistant",
            "content": [{"type": "thinking", "thinking": "Hm", "signature": ""}, use],
        },
        {
            "role": "user",
            "content": [result | {"content": [{"type": "text", "text": "No"}, image]}],
        },
        {"role": "assistant", "content": "It is"},
    ]
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    system = [{"type": "text", "text": "Be brief."}]
    reply = sdk.messages.with_raw_response.create(
        **HELLO | {"messages": messages}, system=system, tools=[WEATHER], tool_choice=choice
    )
    path = f"/v1/requests/{reply.headers['request-id']}/envelope"
    function = {
        "name": "weather",
        "description": "The weather.",
        "parameters": WEATHER["input_schema"],
    }
    call = {"name": "weather", "arguments": '{"city":"Oslo"}'}
    assert service.http_with(sdk.api_key).get(path).json()["body"] == {
        "model": "chat",
        "max_tokens": 5,
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "One\nTwo"},
            {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"id": "t1", "type": "function", "function": call}],
            },
            {"role": "tool", "tool_call_id": "t1", "content": "Error: No"},
            {
                "role": "user",
                "content": [
                    {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
                ],
            },
            {"role": "assistant", "content": "It is"},
        ],
        "tools": [{"type": "function", "function": function}],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "continue_final_message": True,
        "add_generation_prompt": False,
    }


def streamed(sdk, engine, drive, **parameters):
    """The final message, once `drive` has run the engine. Each event is checked."""

    def read():
        with sdk.messages.stream(**HELLO | {"model": "held"} | parameters) as stream:
            for event in stream:
                if event.type.startswith(("message_", "content_block_")):
                    TypeAdapter(RawMessageStreamEvent).validate_python(
                        event.to_dict(warnings=False)
                    )
                texts.extend([event.text] if event.type == "text" else [])
            return checked(stream.get_final_message())

    texts = []
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(read)
        drive(texts)
        return reading.result(30)


def answer(finish_reason="tool_calls", **message):
    return {"choices": [{"message": message, "finish_reason": finish_reason}], "usage": USAGE}


@pytest.mark.parametrize("asked", [{}, {"thinking": {"type": "adaptive", "display": "omitted"}}])
def test_a_stream_has_live_text_and_then_tool_calls_and_usage(sdk, engine, asked):
    def drive(texts):
        engine.say("Hello", Delta("Let me "))
        eventually(lambda: texts == ["Let me "])
        engine.say("Hello", Delta("look."))
        engine.end("Hello", answer(content="Let me look.", reasoning="Unasked", tool_calls=[CALL]))

    message = streamed(sdk, engine, drive, tools=[WEATHER], **asked)
    text, use = message.content
    assert (text.text, use.name, use.input) == ("Let me look.", "weather", {"city": "Oslo"})
    usage = message.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (14, 16, 4)
    assert message.stop_reason == "tool_use"


def test_thinking_comes_first_and_a_broken_tool_call_is_text(sdk, engine):
    broken = CALL | {"function": {"name": "weather", "arguments": '{"city": "Os'}}

    def drive(_):
        engine.end("Hello", answer("length", content=None, reasoning="Hm", tool_calls=[broken]))

    message = streamed(sdk, engine, drive, thinking={"type": "between_tools"})
    assert [message.content[0].thinking, message.content[1].text] == ["Hm", 'weather({"city": "Os)']
    assert message.stop_reason == "max_tokens"


def test_an_error_in_the_middle_of_a_stream_is_raised(sdk, engine):
    def drive(texts):
        engine.say("Hello", Delta("So"))
        eventually(lambda: texts)
        engine.end("Hello", BadRequestError("engine_said_no", "No."))

    with pytest.raises(anthropic.APIStatusError, match=r"^No"):
        streamed(sdk, engine, drive)


@pytest.mark.parametrize(
    ("changes", "kind", "said"),
    [
        ({"model": "nothing"}, "not_found_error", "'nothing'"),
        ({"max_tokens": 0}, "invalid_request_error", "max_tokens"),
        (
            {"messages": [{"role": "user", "content": [{"type": "server_tool_use"}]}]},
            "invalid_request_error",
            r"messages\[0\].content\[0\]: .*server_tool_use",
        ),
        (
            {"messages": [{"role": "user", "content": [{"type": "thinking"}]}]},
            "invalid_request_error",
            "can't have a thinking",
        ),
        (
            {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
            "invalid_request_error",
            "tools",
        ),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": "text"}}}},
            "invalid_request_error",
            "output_config.format.schema: is not a valid",
        ),
        (
            {"tools": [WEATHER | {"input_schema": {"type": 1}}], "tool_choice": {"type": "any"}},
            "invalid_request_error",
            r"tools\[0\].input_schema: is not a valid",
        ),
        ({"container": "c"}, "invalid_request_error", "container"),
        (
            {"messages": [{"role": "user", "content": "word " * 99_999}], "stream": True},
            "invalid_request_error",
            "context",
        ),
    ],
)
def test_an_error_has_anthropics_shape_and_names_its_cause(sdk, changes, kind, said):
    with pytest.raises(anthropic.APIStatusError, match=said) as caught:
        sdk.messages.create(**HELLO | changes)
    assert ErrorResponse.model_validate(caught.value.body).error.type == kind


def test_models_and_a_wrong_key(sdk, new_sdk):
    models = [ModelInfo.model_validate(model.to_dict()) for model in sdk.models.list()]
    assert [model.id for model in models] == ["held", "chat", "unserved"]
    assert sdk.models.retrieve("chat").display_name == "chat"
    stranger = new_sdk("wrong")
    for call in (stranger.models.list, lambda: stranger.messages.create(**HELLO)):
        with pytest.raises(anthropic.AuthenticationError) as caught:
            call()
        assert ErrorResponse.model_validate(caught.value.body).error.type == "authentication_error"
