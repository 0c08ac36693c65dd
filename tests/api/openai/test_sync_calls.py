"""Chat, completion and embedding calls through OpenAI's SDK: what they answer, streamed or not."""

import contextlib
import json
import re

import openai
import pydantic
import pytest

from queue_service.api.openai import sync_streams
from queue_service.consumers.replica.replica import Replica
from queue_service.settings import ModelSettings, parse_settings
from tests.support.scripted_server import END, HELLO, ScriptedServer, chunk, event
from tests.support.service import Service, eventually, simulated
from tests.support.sync_calls import asking, sdk, text_of

URLS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings")
USAGE = {"stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def service(new_document):
    models = [simulated(), simulated("org/live", token_seconds=0.01), simulated("remote")]
    document = new_document(models=models, auth="keys")
    with contextlib.closing(Service(parse_settings(document))) as shared:
        shared.stop("remote")
        yield shared


@pytest.fixture(scope="module")
def client(service):
    with sdk(service) as opened:
        yield opened


@pytest.fixture(scope="module")
def remote(service):
    """The server behind the model `remote`."""
    server = ScriptedServer()
    server.streams([*HELLO, *END])
    service.run(server.start())
    engine = {"type": "openai", "base_url": server.url}
    model = ModelSettings.model_validate({"name": "remote", "engine": engine})
    service.add("theirs", Replica(service.settings, service.database, model, "theirs"))
    eventually(lambda: any(r["state"] == "ready" for r in service.model("remote")["replicas"]))
    yield server
    service.stop("theirs")
    service.run(server.stop())


def plainly(completion):
    """Without what only the SDK's accumulator adds."""
    document = completion.model_dump(exclude_none=True, warnings=False)
    for choice in document["choices"]:
        for call in choice["message"].get("tool_calls", ()):
            call.pop("index", None)
    return document


def both_ways(client, key, **fields):
    """One request's answer from a stream, which must be that of a repeat without one."""
    fields["extra_headers"] = {"Idempotency-Key": key}
    with client.chat.completions.stream(**fields, **USAGE) as stream:
        streamed = stream.until_done().current_completion_snapshot
    whole = client.chat.completions.create(**fields)
    assert plainly(streamed) == plainly(whole)
    return whole


def test_a_chat_call_is_a_request_with_the_queues_options(service, client, new_receiver):
    receiver = new_receiver()
    options = {"priority": 3, "expires_in": 60, "custom_id": "mine", "webhook": receiver.url}
    answer = client.chat.completions.create(**asking("Hi", metadata={"a": "b"}), extra_body=options)
    status = service.client.get(answer._request_id).status()
    assert answer.choices[0].message.content == status.text != ""
    assert (answer.id, answer.model) == (f"chatcmpl-{status.id}", "chat")
    assert (status.priority, status.custom_id, status.metadata) == (3, "mine", {"a": "b"})
    assert json.loads(eventually(lambda: receiver.received)[0].body)["data"]["id"] == status.id


def test_a_chat_stream_has_openais_frames(service, client):
    asked = asking("Hi", "org/live", max_tokens=40, temperature=0, extra_body={"ignore_eos": True})
    stream = client.chat.completions.create(**asked, stream=True, **USAGE)
    first, *texts, last, usage = chunks = list(stream)
    status = service.client.get(stream.response.headers["x-request-id"]).status()
    assert {(c.id, c.created) for c in chunks} == {
        (f"chatcmpl-{status.id}", int(status.created_at.timestamp()))
    }
    assert first.choices[0].delta.role == "assistant"
    assert text_of(texts) == status.text
    assert [c.choices[0].finish_reason for c in (first, *texts)] == [None] * (len(texts) + 1)
    assert last.choices[0].finish_reason == "length"
    assert (usage.choices, usage.usage.completion_tokens) == ([], 40)

    raw = service.http.post(URLS[0], json=asking("Hi", stream=True))
    assert raw.headers["content-type"].startswith("text/event-stream")
    assert raw.text.endswith("\n\ndata: [DONE]\n\n")
    assert "usage" not in raw.text


def test_several_choices_add_up_to_the_whole_answer(client):
    assert len(both_ways(client, "n", **asking("Hi", "org/live", n=3, max_tokens=9)).choices) == 3


def test_tool_calls_reasoning_and_refusals_add_up_to_the_whole_answer(client, remote):
    def call(index, **function):
        return [{"index": index, "id": f"call{index}", "type": "function", "function": function}]

    remote.streams(
        [
            chunk(role="assistant", reasoning="Let me see."),
            chunk(tool_calls=call(0, name="add", arguments='{"a": 1}')),
            chunk("tool_calls", tool_calls=call(1, name="now")),
            chunk("stop", index=1, role="assistant", refusal="No."),
            chunk(index=2, role="assistant", content="First this."),
            chunk("tool_calls", index=2, tool_calls=call(0, name="now", arguments="{}")),
            event({"choices": [], "system_fingerprint": "fp"}),
            *END,
        ]
    )
    first, second, third = both_ways(client, "tools", **asking("Add", "remote", n=3)).choices
    assert [call.function.name for call in first.message.tool_calls] == ["add", "now"]
    assert (first.message.content, first.message.reasoning) == (None, "Let me see.")
    assert (second.message.refusal, third.message.content) == ("No.", "First this.")


def test_logprobs_come_with_their_text(client, remote):
    def token(text, finish_reason=None):
        logprobs = {"content": [{"token": text, "logprob": -1, "top_logprobs": []}]}
        return chunk(finish_reason, logprobs=logprobs, content=text)

    remote.streams([token("a"), token("b", "stop"), *END])
    asked = asking("Spell", "remote", logprobs=True)
    assert len(both_ways(client, "logprobs", **asked).choices[0].logprobs.content) == 2
    choices = [c.choices[0] for c in client.chat.completions.create(**asked, stream=True)]
    [spoken] = [choice for choice in choices if choice.delta.content]
    assert [entry.token for entry in spoken.logprobs.content] == ["a", "b"]


async def test_the_async_client_parses_and_streams(service, remote):
    class City(pydantic.BaseModel):
        name: str

    remote.streams([chunk(content='{"name": '), chunk("stop", content='"Oslo"}'), *END])
    asked = asking("A city", "remote", response_format=City)
    async with sdk(service, kind=openai.AsyncOpenAI) as client:
        parsed = await client.chat.completions.parse(**asked)
        async with client.chat.completions.stream(**asked) as stream:
            streamed = await stream.get_final_completion()
    assert {answer.choices[0].message.parsed.name for answer in (parsed, streamed)} == {"Oslo"}
    assert remote.bodies[-1]["response_format"]["json_schema"]["name"] == "City"


@pytest.mark.filterwarnings("ignore:deprecated")
@pytest.mark.parametrize("fields", [{}, {"prompt": ["a", "b"], "n": 2}, {"echo": True}], ids=str)
def test_a_completion_is_the_same_streamed_or_not(service, client, fields):
    asked = {"model": "org/live", "prompt": "Once", "max_tokens": 9} | fields
    asked["extra_body"] = {"idempotency_key": str(fields)}
    # The SDK's type has no room for the null `finish_reason` that OpenAI itself streams.
    with sdk(service, _strict_response_validation=False) as lenient:
        *chunks, usage = lenient.completions.create(**asked, stream=True, **USAGE)
    whole = client.completions.create(**asked)
    assert ({c.id for c in chunks}, usage.usage) == ({whole.id}, whole.usage)
    for choice in whole.choices:
        parts = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text != ""
        assert [p.finish_reason for p in parts if p.finish_reason] == [choice.finish_reason]


def test_embeddings_come_as_floats_or_as_base64(service, client):
    asked = {"model": "chat", "input": ["a", "b"], "dimensions": 8}
    floats = client.embeddings.create(**asked, encoding_format="float")
    # The SDK asks for base64 by itself, and its strict check comes before its own decoding.
    with sdk(service, _strict_response_validation=False) as lenient:
        unpacked = lenient.embeddings.create(**asked)
        packed = lenient.embeddings.create(**asked, encoding_format="base64")
    assert [type(row.embedding) for row in packed.data] == [str, str]
    for exact, near in zip(floats.data, unpacked.data, strict=True):
        assert near.embedding == pytest.approx(exact.embedding, abs=1e-6)
        assert len(exact.embedding) == 8
    assert service.client.get(floats._request_id).status().status == "succeeded"


def test_models_are_listed_and_retrieved(client):
    assert [model.id for model in client.models.list()] == ["chat", "org/live", "remote"]
    assert client.models.retrieve("org/live").id == "org/live"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("gpt")


@pytest.mark.parametrize(
    ("changes", "param", "words"),
    [
        ({"temperature": 9}, "temperature", "temperature: "),
        ({"messages": [{"role": "nobody"}]}, "messages[0].role", "messages[0].role: "),
        ({"priority": 99}, "priority", "priority: "),
        ({"priorty": 1}, "priorty", "Unknown field 'priorty'. Did you mean 'priority'?"),
        ({"url": "/v1/embeddings"}, "url", "Unknown field"),
        ({"\ud800": 1}, "\\ud800", "Unknown field"),
        ({"user": "\ud800"}, None, "user "),
        ({"stream": "yes"}, "stream", "stream: "),
        ({"stream": True, "stream_options": 1}, "stream_options", "stream_options: "),
        (
            {"stream": True, "stream_options": {"include_usage": 1}},
            "stream_options.include_usage",
            "stream_options.include_usage: ",
        ),
        ({"chat_template_kwargs": {"chat_template": ""}}, None, "chat_template_kwargs can't"),
    ],
)
def test_a_refusal_names_the_field_as_it_was_written(service, changes, param, words):
    reply = service.http.post(URLS[0], content=json.dumps(asking("Hi") | changes))
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, param)
    assert error["message"].startswith(words)


@pytest.mark.parametrize("stream", [False, True])
def test_an_early_failure_is_an_http_error(service, client, stream, monkeypatch):
    monkeypatch.setattr(sync_streams, "KEEP_ALIVE_SECONDS", 60)
    with pytest.raises(openai.NotFoundError, match="Unknown model"):
        client.chat.completions.create(**asking("Hi", "gpt"), stream=stream)
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(**asking("Hi", max_tokens=10**6), stream=stream)
    assert raised.value.code == "context_length_exceeded"
    assert service.client.get(raised.value.request_id).status().status == "failed"


@pytest.mark.parametrize("url", URLS)
def test_a_call_needs_a_key_and_an_object(service, url):
    assert service.http_with(None).post(url, json={}).status_code == 401
    assert {service.http.post(url, content=b).status_code for b in ("", "[]", "{}")} == {400}


def test_an_idempotency_key_is_one_request_of_one_tenant(service, client):
    once = {"extra_headers": {"Idempotency-Key": "once"}}
    first = client.chat.completions.create(**asking("a"), **once)
    assert client.chat.completions.create(**asking("a"), **once) == first
    with pytest.raises(openai.ConflictError):
        client.chat.completions.create(**asking("b"), **once)
    stranger = service.new_key("stranger")
    with sdk(service, stranger) as theirs:
        assert theirs.chat.completions.create(**asking("b"), **once).id != first.id
    assert service.http_with(stranger).get(f"/v1/requests/{first._request_id}").status_code == 404


def test_openapi_has_every_part_that_the_calls_refer_to(service):
    document = service.http.get("/openapi.json").json()
    text = json.dumps([document["paths"][url] for url in URLS])
    names = set(re.findall(r'"\$ref": "#/(?:components/schemas/)?([^"]+)"', text))
    assert "ErrorReply" in names <= document["components"]["schemas"].keys()
