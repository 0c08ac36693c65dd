"""OpenAI's Responses API through its own SDK: calls, polling, conversations and webhooks."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest
from openai.types.responses import Response

from queue_service import verify_webhook
from queue_service.engines.protocol import BadRequestError
from queue_service.engines.simulated.model import expected_text
from tests.support.receiver import Receiver
from tests.support.responses import SECRET, client, on_kafka, request_of, sdk, serving
from tests.support.service import eventually

__all__ = ["client"]

WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}, "strict": True}


@pytest.fixture(scope="module")
def receiver():
    started = Receiver([])
    yield started
    started.close()


@pytest.fixture(scope="module")
def service(new_document, receiver):
    with serving(new_document, webhook=receiver.url) as shared:
        yield shared


def polled(client, response, state):
    def probe():
        found = client.responses.retrieve(response.id)
        return found.status == state and found

    return eventually(probe)


def answered(engine, prompt, outcome, call):
    with ThreadPoolExecutor() as pool:
        coming = pool.submit(call)
        engine.end(prompt, outcome)
        return coming.result()


def test_a_call_gives_the_chat_answer_as_a_response_and_is_a_request_too(service, client):
    response = client.responses.create(input="Why?", metadata={"topic": "sky"})
    assert response.output_text == expected_text({"prompt": "Why?"})
    assert (response.status, response.model, response.metadata) == (
        "completed",
        "chat",
        {"topic": "sky"},
    )
    assert client.responses.retrieve(response.id) == response
    [status] = service.client.list(metadata={"topic": "sky"})
    assert status.id == request_of(service, response.id).id
    assert (status.text, status.finish_reason) == (response.output_text, "stop")
    assert status.usage["output_tokens"] == response.usage.output_tokens > 0


def test_an_envelope_takes_the_url_and_a_retry_changes_it_in_the_flat_form(service, client):
    body = {"input": "Why?", "max_output_tokens": 2, "ignore_eos": True}
    sent = service.http.post("/v1/requests", json={"url": "/v1/responses", "body": body})
    handle = service.client.get(sent.json()["id"])
    status = handle.result(30)
    response = Response.model_validate(status.response)
    assert (status.finish_reason, response.status) == ("length", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert client.responses.retrieve(response.id).output_text == status.text
    assert handle.retry(max_tokens=3).result(30).usage["output_tokens"] == 3


def test_a_background_response_is_there_at_every_stage(service, client, engine):
    with on_kafka(service):
        response = client.responses.create(model="held", input="a", background=True)
        assert (response.status, response.model, response.background) == ("queued", "held", True)
        assert client.responses.retrieve(response.id).status == "queued"
        unwanted = client.responses.create(model="held", input="b", background=True)
        assert client.responses.cancel(unwanted.id).status == "cancelled"
    assert polled(client, response, "in_progress").created_at == response.created_at
    engine.end("a", "Done.")
    assert polled(client, response, "completed").created_at == response.created_at
    assert client.responses.cancel(response.id).output_text == "Done."
    assert polled(client, unwanted, "cancelled").output == []
    assert not engine.attempts_at("b")


def test_each_end_sends_openais_event_to_the_tenants_webhook(client, engine, receiver):
    made = {
        state: client.responses.create(model="held", input=state, background=True)
        for state in ("completed", "incomplete", "failed", "cancelled")
    }
    engine.end("completed")
    engine.end(
        "incomplete", {"choices": [{"message": {"content": "a"}, "finish_reason": "length"}]}
    )
    engine.end("failed", BadRequestError("context_length_exceeded", "Too long."))
    client.responses.cancel(made["cancelled"].id)
    for state, response in made.items():
        [sent] = eventually(
            lambda r=response: [x for x in receiver.received if r.id.encode() in x.body]
        )
        event = client.webhooks.unwrap(sent.body, sent.headers)
        assert (event.type, event.data.id) == (f"response.{state}", response.id)
        assert verify_webhook(sent.body, sent.headers, SECRET)["data"] == {"id": response.id}
    error = client.responses.retrieve(made["failed"].id).error
    assert (error.code, error.type) == ("invalid_prompt", "context_length_exceeded")


def test_one_that_expires_has_failed_and_tells_its_own_webhook(client, new_receiver):
    own = new_receiver()
    extra = {"webhook": own.url, "expires_in": 0.01}
    response = client.responses.create(model="held", input="a", background=True, extra_body=extra)
    [sent] = eventually(lambda: own.received)
    assert client.webhooks.unwrap(sent.body, sent.headers).type == "response.failed"
    assert client.responses.retrieve(response.id).error.type == "expired"


def test_a_function_call_is_answered_through_the_previous_response(client, engine):
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    calling = {"choices": [{"message": {"content": None, "reasoning": "Hm", "tool_calls": [call]}}]}
    asked = {"model": "held", "tools": [WEATHER]}
    first = answered(engine, "a", calling, lambda: client.responses.create(input="a", **asked))
    assert [item.type for item in first.output] == ["reasoning", "function_call"]
    reply = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "Rain"}
    second = client.responses.create(
        input=[reply], previous_response_id=first.id, background=True, **asked
    )
    client.responses.delete(first.id)
    engine.end("a", "Wet.")
    assert engine.attempts_at("a")[1].body["messages"] == [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "Rain"},
    ]
    assert second.previous_response_id == polled(client, second, "completed").previous_response_id
    assert second.previous_response_id == first.id
    kinds = [item.type for item in client.responses.input_items.list(second.id, limit=1)]
    assert kinds == ["function_call_output", "function_call", "reasoning", "message"]
    with pytest.raises(openai.BadRequestError) as refused:
        client.responses.create(input="b", previous_response_id=first.id)
    assert refused.value.code == "previous_response_not_found"


def test_parse_sends_the_schema_and_reads_the_answer(client, engine):
    class City(pydantic.BaseModel):
        name: str

    def parse():
        return client.responses.parse(model="held", input="a", text_format=City)

    assert answered(engine, "a", '{"name": "Oslo"}', parse).output_parsed == City(name="Oslo")
    schema = engine.attempts_at("a")[0].body["response_format"]["json_schema"]
    assert (schema["name"], schema["schema"]["required"]) == ("City", ["name"])


def test_errors_name_the_field_as_the_caller_wrote_it(client):
    earlier = client.responses.create(input="a")
    with pytest.raises(openai.BadRequestError) as refused:
        client.responses.create(input="a", tools=[{"type": "web_search"}])
    assert refused.value.param == "tools[0]"
    with pytest.raises(openai.BadRequestError) as refused:
        client.responses.create(input=[{"role": "user"}], previous_response_id=earlier.id)
    assert refused.value.param == "input[0].content"
    with pytest.raises(openai.BadRequestError) as refused:
        client.responses.create(input="a", max_output_tokens=99_000_000)
    assert refused.value.code == "context_length_exceeded"


def test_a_body_that_is_too_deep_is_refused_before_earlier_turns_are_added(service, client):
    earlier, deep = client.responses.create(input="a").id, "[" * 1000 + "]" * 1000
    body = f'{{"previous_response_id": "{earlier}", "tools": {deep}}}'
    refused = service.http.post("/v1/responses", content=body)
    assert (refused.status_code, "nested deeper" in refused.text) == (400, True)


def test_a_caller_who_leaves_cancels_a_foreground_call(service, client, engine):
    with pytest.raises(openai.APITimeoutError):
        client.responses.create(model="held", input="a", metadata={"left": "yes"}, timeout=0.3)
    eventually(lambda: list(service.client.list(status="cancelled", metadata={"left": "yes"})))


def test_an_idempotency_key_is_one_response(client):
    key = {"Idempotency-Key": "once"}
    first = client.responses.create(input="a", extra_headers=key)
    assert client.responses.create(input="a", extra_headers=key) == first
    with pytest.raises(openai.ConflictError):
        client.responses.create(input="b", extra_headers=key)


def test_an_id_is_unknown_unless_it_is_a_kept_response_of_the_callers(service, client):
    kept, deleted = (client.responses.create(input="a", background=True).id for _ in range(2))
    client.responses.delete(deleted)
    chat = service.client.submit("a").result(30).id
    unstored = client.responses.create(input="a", store=False).id
    with sdk(service, service.new_key("other")) as other, sdk(service, "wrong") as stranger:
        for who, response_id, error in [
            (other, kept, openai.NotFoundError),
            (stranger, kept, openai.AuthenticationError),
            (client, deleted, openai.NotFoundError),
            (client, chat, openai.NotFoundError),
            (client, chat.replace("req_", "resp_"), openai.NotFoundError),
        ]:
            routes = who.responses
            for route in (routes.retrieve, routes.cancel, routes.delete, routes.input_items.list):
                with pytest.raises(error):
                    route(response_id)
            with pytest.raises(error):
                routes.retrieve(response_id, stream=True)
        with pytest.raises(openai.AuthenticationError):
            stranger.responses.create(input="a")
        with pytest.raises(openai.BadRequestError, match="No response has the id"):
            other.responses.create(input="a", previous_response_id=kept)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(unstored)
    client.responses.delete(unstored)
    assert client.responses.retrieve(kept).id == kept
