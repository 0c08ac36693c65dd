import asyncio
import json
import math
import traceback
from dataclasses import replace

import pytest
from pydantic import ValidationError

from queue_service.engines.protocol import (
    BadRequestError,
    BusyError,
    EngineDeadError,
    Load,
    TransientError,
)
from tests.support.attempts import (
    answer,
    chat,
    completion,
    embedding,
    model,
    running,
    started,
    text,
    until_load,
)
from tests.support.scripted_server import DONE, END, HELLO, USAGE, chunk, engine_on, event

KEY = "sk-very-secret"
COMPLETIONS = "/v1/completions"


async def test_reasoning_tools_and_several_choices_are_assembled(server):
    def call(index, **function):
        opening = {"id": f"call{index}", "type": "function"} if "name" in function else {}
        return [{"index": index, "function": function, **opening}]

    server.streams(
        [
            chunk(role="assistant", reasoning="Let me "),
            chunk(index=1, role="assistant", content="No"),
            chunk(reasoning="see.", tool_calls=call(0, name="add", arguments='{"a"')),
            chunk(tool_calls=call(1, name="now")),
            chunk("tool_calls", tool_calls=call(0, arguments=": 1}")),
            chunk("stop", index=1, role="assistant", content=" idea"),
            *END,
        ]
    )
    async with engine_on(server) as engine:
        response = await answer(engine, chat(n=2))
    first, second = (choice["message"] for choice in response["choices"])
    assert (first["content"], first["reasoning"]) == (None, "Let me see.")
    assert first["tool_calls"] == [
        {"id": "call0", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}},
        {"id": "call1", "type": "function", "function": {"name": "now", "arguments": ""}},
    ]
    assert second == {"role": "assistant", "content": "No idea"}
    assert response["usage"] == USAGE


async def test_chat_logprobs_are_joined_and_finite(server):
    def token(logprob):
        entry = {"token": "a", "logprob": logprob, "bytes": [97]}
        return {"content": [entry | {"top_logprobs": [entry]}]}

    logprobs = [-0.5, -math.inf, math.nan, None]
    server.streams(
        [*(chunk(content="a", logprobs=token(f)) for f in logprobs), chunk("stop"), *END]
    )
    async with engine_on(server) as engine:
        tokens = (await answer(engine, chat(logprobs=True)))["choices"][0]["logprobs"]["content"]
    assert [token["logprob"] for token in tokens] == [-0.5, -9999.0, -9999.0, -9999.0]
    assert tokens[1]["top_logprobs"][0]["logprob"] == -9999.0


async def test_completion_logprobs_are_joined_and_finite(server):
    def piece(logprob, reason):
        logprobs = {"tokens": ["a"], "token_logprobs": [logprob], "top_logprobs": [{"a": logprob}]}
        return event({"choices": [{"text": "a", "logprobs": logprobs, "finish_reason": reason}]})

    server.streams([piece(-1.0, None), piece(-math.inf, "length"), *END], path=COMPLETIONS)
    async with engine_on(server) as engine:
        logprobs = (await answer(engine, completion(logprobs=1)))["choices"][0]["logprobs"]
    assert logprobs["token_logprobs"] == [-1.0, -9999.0]
    assert logprobs["top_logprobs"] == [{"a": -1.0}, {"a": -9999.0}]


@pytest.mark.parametrize(
    "pieces",
    [
        [bytes([byte]) for byte in b"".join(HELLO + END)],
        [b": hello\r\n\r\n" + b"".join(HELLO + END).replace(b"\n", b"\r\n")],
        [*HELLO, END[0]],
        [*HELLO, b"data:[DONE]"],
    ],
    ids=["byte by byte", "CRLF and a comment", "no [DONE]", "no usage or last newline"],
)
async def test_each_framing_of_a_stream_is_read(server, pieces):
    server.streams(pieces)
    async with engine_on(server) as engine:
        assert text(await answer(engine, chat())) == "Héllo"


async def test_a_server_may_ignore_stream(server):
    message = {"role": "assistant", "content": "Half \ud83d"}
    server.replies({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]})
    async with engine_on(server) as engine:
        assert text(await answer(engine, chat())) == "Half \ufffd"


@pytest.mark.parametrize(
    ("pieces", "then"),
    [
        (HELLO[:1], "cut"),
        (HELLO[:1], "end"),
        (HELLO, "end"),
        ([HELLO[0], DONE], "end"),
        ([DONE], "end"),
        ([HELLO[0], chunk("abort"), *END], "end"),
        ([HELLO[0], event({"error": {"message": "Out of memory", "code": 500}}), DONE], "end"),
        ([b"data: {not json\n\n", *HELLO, *END], "end"),
        ([event({"choices": ["what"]}), *HELLO, *END], "end"),
        ([chunk(content=7), *HELLO, *END], "end"),
    ],
)
async def test_a_broken_stream_is_a_transient_error(server, pieces, then):
    server.streams(pieces, then)
    async with engine_on(server) as engine:
        with pytest.raises(TransientError):
            await answer(engine, chat())


async def test_keep_alive_comments_do_not_hide_a_stall(server):
    server.streams(HELLO[:1], then="ping")
    async with engine_on(server, stall_seconds=0.3) as engine:
        with pytest.raises(TransientError, match="sent nothing"):
            await answer(engine, chat())


async def test_a_reply_has_a_largest_size(server):
    server.streams([b"data: " + b"x" * 2000], then="ping")
    async with engine_on(server, max_response_bytes=1000) as engine:
        with pytest.raises(TransientError, match="max_response_bytes"):
            await answer(engine, chat())


@pytest.mark.parametrize("data", [[], [{"index": 0, "embedding": [math.nan]}]])
async def test_a_missing_or_broken_embedding_is_a_transient_error(server, data):
    server.replies({"data": data}, path="/v1/embeddings")
    async with engine_on(server) as engine:
        with pytest.raises(TransientError):
            await answer(engine, embedding())


@pytest.mark.parametrize(
    ("status", "header", "seconds"),
    [
        (429, "7", 7),
        (503, "Thu, 01 Jan 1970 00:00:00 GMT", 0),
        (429, "999999", 300),
        (429, "soon", None),
        (503, "nan", None),
    ],
)
async def test_a_busy_server_says_when_to_come_back(server, status, header, seconds):
    server.replies("Slow down", status, {"Retry-After": header})
    async with engine_on(server) as engine:
        with pytest.raises(BusyError) as caught:
            await answer(engine, chat())
        await until_load(engine, running=0, waiting=0)
    assert caught.value.retry_after == seconds


@pytest.mark.parametrize(
    ("status", "document", "code"),
    [
        (400, {"error": {"message": "Bad tool", "code": 400}}, "invalid_request"),
        (400, {"object": "error", "message": "Bad tool"}, "invalid_request"),
        (422, {"error": {"message": "Bad tool", "code": "invalid_value"}}, "invalid_value"),
        (413, "Bad tool", "invalid_request"),
        (404, {"detail": "Bad tool route"}, "unsupported_endpoint"),
    ],
)
async def test_a_refusal_fails_the_request_in_the_servers_words(server, status, document, code):
    server.replies(document, status)
    async with engine_on(server) as engine:
        with pytest.raises(BadRequestError, match="Bad tool") as caught:
            await answer(engine, chat())
    assert caught.value.code == code


@pytest.mark.parametrize("status", [408, 500, 502])
async def test_a_servers_own_error_is_a_transient_error(server, status):
    server.replies("Oops", status)
    async with engine_on(server) as engine:
        with pytest.raises(TransientError, match="Oops"):
            await answer(engine, chat())


@pytest.mark.parametrize(
    ("status", "cause"), [(401, "api_key"), (404, "weights"), (307, "base_url")]
)
async def test_a_configuration_error_stops_the_engine_and_fails_no_request(server, status, cause):
    error = {"error": {"message": "The model `theirs` does not exist."}}
    server.replies(error, status, {"Location": "/elsewhere"})
    async with engine_on(server) as engine:
        with pytest.raises(BusyError):
            await answer(engine, chat())
        with pytest.raises(EngineDeadError, match=cause):
            await engine.load()
    assert "/elsewhere" not in [request.path for request in server.requests]


async def test_a_wrong_base_url_fails_no_request(server):
    server.routes.clear()
    async with engine_on(server) as engine:
        with pytest.raises(BusyError, match="base_url"):
            await answer(engine, chat())


async def test_a_server_that_went_down_costs_requests_nothing(server):
    async with engine_on(server) as engine:
        await server.stop()
        with pytest.raises(EngineDeadError, match="Can't connect"):
            for _ in range(2):  # The first may still find the old connection.
                await engine.load()
        with pytest.raises(BusyError):
            await answer(engine, chat())


async def test_stopping_wakes_an_attempt_that_waits_in_mid_answer(server):
    server.streams([chunk(role="assistant", content="Hé")], then="ping")
    async with engine_on(server) as engine, running(engine, chat()) as events:
        reading = asyncio.ensure_future(anext(events))
        await asyncio.sleep(0)
        await engine.stop()
        with pytest.raises(EngineDeadError, match="stopped"):
            await asyncio.wait_for(reading, 30)


@pytest.mark.parametrize("status", [502, 503])
async def test_behind_a_proxy_only_the_attempt_at_the_crash_is_charged(server, status):
    async with engine_on(server) as engine:
        server.replies("Down", status)
        server.replies("Down", status, path="/v1/models")
        with pytest.raises(TransientError):
            await answer(engine, chat())
        with pytest.raises(BusyError):
            await answer(engine, chat())
        with pytest.raises(EngineDeadError, match="Down"):
            await engine.load()


async def test_a_403_is_charged_to_the_request_unless_the_key_is_refused_everywhere(server):
    server.replies("Forbidden", 403)
    async with engine_on(server) as engine:
        with pytest.raises(TransientError, match="403"):
            await answer(engine, chat())
        server.replies("Forbidden", 403, path="/v1/models")
        with pytest.raises(BusyError, match="api_key"):
            await answer(engine, chat())


async def test_a_token_id_that_no_checkpoint_could_hold_is_a_transient_error(server):
    chunk = {"choices": [{"index": 0, "delta": {"content": "a"}, "token_ids": [-1]}]}
    server.streams([b"data: %b\n\n" % json.dumps(chunk).encode()])
    async with engine_on(server) as engine:
        with pytest.raises(TransientError, match="OpenAI's format"):
            await answer(engine, chat())


@pytest.mark.parametrize("status", [400, 401, 429, 500])
async def test_the_key_is_sent_and_never_shown(server, status):
    server.replies({"error": {"message": f"You sent Bearer {KEY}"}}, status)
    async with engine_on(server, api_key=f"{KEY}\n") as engine:
        with pytest.raises((BadRequestError, BusyError, TransientError)) as caught:
            await answer(engine, chat())
    assert server.requests[-1].headers["Authorization"] == f"Bearer {KEY}"
    assert KEY not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("weights", "listed", "sent"),
    [
        ("named", ["theirs"], "named"),
        (None, ["theirs"], "theirs"),
        (None, ["theirs", "org/Ours"], "org/Ours"),
        (None, ["org/ours", "ours"], "ours"),
        (None, ["one", "two"], "ours"),
        (None, [], "ours"),
    ],
)
async def test_the_servers_name_for_the_model_is_sent(server, weights, listed, sent):
    server.lists(*listed)
    server.streams(HELLO + END)
    async with engine_on(server, weights) as engine:
        await answer(engine, chat())
    assert server.bodies[0]["model"] == sent


async def test_adapters_on_the_server_are_told_from_the_model_and_share_no_salt(server):
    cards = [{"id": "theirs"}, {"id": "sql-v2"}, {"id": "unused", "parent": "theirs"}]
    server.replies({"data": cards}, path="/v1/models")
    server.streams(HELLO + END)
    engine_settings = {"type": "openai", "base_url": server.url, "cache_salt": True}
    async with started(model(engine_settings, adapters={"sql": "sql-v2"})) as engine:
        for adapter in ("", "sql"):
            await answer(engine, replace(chat(), adapter=adapter))
    assert [body["model"] for body in server.bodies] == ["theirs", "sql-v2"]
    assert len({body["cache_salt"] for body in server.bodies}) == 2
    with pytest.raises(EngineDeadError, match="no model 'law-v1', for the adapter 'law'"):
        async with started(model(engine_settings, adapters={"law": "law-v1"})):
            pass


async def test_the_body_keeps_its_order_and_gains_openais_defaults(server):
    schema = {"properties": {"zebra": {}, "apple": {}, "mango": {}}}
    response_format = {"type": "json_schema", "json_schema": schema}
    server.streams(HELLO + END)
    async with engine_on(server) as engine:
        await answer(engine, chat(response_format=response_format, stream=False, top_p=0.5))
    (body,) = server.bodies
    assert list(body["response_format"]["json_schema"]["properties"]) == ["zebra", "apple", "mango"]
    assert (body["temperature"], body["top_p"], body["stream"]) == (1, 0.5, True)
    assert "cache_salt" not in body


async def test_each_tenant_has_its_own_salt_where_asked(server):
    server.streams(HELLO + END)
    async with engine_on(server, cache_salt=True) as engine:
        for tenant in ("a", "b", "a"):
            await answer(engine, chat(tenant=tenant))
    first, second, third = (body["cache_salt"] for body in server.bodies)
    assert first == third != second


async def test_on_vllm_tenants_share_no_salt_and_no_name_for_media(server):
    image = {"type": "image_url", "image_url": None, "uuid": "cat"}
    server.lists("theirs", owned_by="vllm")
    server.streams(HELLO + END)
    async with engine_on(server) as engine:
        for tenant in ("a", "b", "a"):
            await answer(engine, chat([image], tenant))
    salts = [body["cache_salt"] for body in server.bodies]
    names = [body["messages"][0]["content"][0]["uuid"] for body in server.bodies]
    assert salts[0] == salts[2] != salts[1]
    assert names[0] == names[2] != names[1]


async def test_a_completion_gets_most_of_the_context_where_nothing_counts_tokens(server):
    server.lists("theirs", max_model_len=1000)
    piece = event({"choices": [{"text": "a", "finish_reason": "stop"}]})
    server.streams([piece, *END], path=COMPLETIONS)
    async with engine_on(server) as engine:
        await answer(engine, completion("x" * 100))
    assert 850 < server.bodies[-1]["max_tokens"] <= 900


async def test_a_proxy_in_the_environment_is_not_used(server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url.removesuffix("/v1"))
    monkeypatch.setenv("no_proxy", "")
    async with engine_on(server):
        assert server.requests[0].raw_path == "/v1/models"


async def test_the_load_is_the_servers_own_metrics(server):
    page = (
        "# HELP vllm:num_requests_running Number of requests\n"
        'vllm:num_requests_running{engine="0",model_name="a b"} 3.0\n'
        'vllm:num_requests_running{engine="1",model_name="a b"} 4.0\n'
        'vllm:num_requests_waiting{engine="0"} 2.0\n'
        'vllm:num_requests_waiting_by_reason{reason="capacity"} 2.0\n'
        'vllm:kv_cache_usage_perc{engine="0"} 2.5e-01\n'
        'vllm:num_preemptions_total{engine="0"} 9.0\n'
        'vllm:num_preemptions_created{engine="0"} 1.7e+09\n'
    )
    server.replies(page, path="/metrics")
    async with engine_on(server) as engine:
        assert await engine.load() == Load(running=7, waiting=2, cache_usage=0.25, preemptions=9)


async def test_a_long_prompt_shows_as_progress_before_vllm_counts_its_tokens(server):
    page = "vllm:num_requests_running 1.0\nvllm:prompt_tokens_total 1e+09\n"
    seen = []
    async with engine_on(server) as engine:
        for usage in (0.101, 0.102, 0.102):
            server.replies(f"{page}vllm:kv_cache_usage_perc {usage}\n", path="/metrics")
            seen.append((await engine.load()).progress)
    assert seen[0] != seen[1] == seen[2]


async def test_without_metrics_the_load_is_what_is_in_flight(server):
    server.streams(HELLO[:1], then="ping")
    async with engine_on(server) as engine, running(engine, chat()):
        assert await engine.load() == await engine.load() == Load(running=1, waiting=0)
    assert [request.path for request in server.requests].count("/metrics") == 1


async def test_more_than_a_hundred_attempts_are_in_flight_at_once(server):
    everyone = asyncio.Barrier(150)
    server.streams(HELLO + END)
    stream = server.routes["/v1/chat/completions"]

    async def reply_to_all_at_once(request):
        await everyone.wait()
        return await stream(request)

    server.routes["/v1/chat/completions"] = reply_to_all_at_once
    async with engine_on(server) as engine:
        responses = await asyncio.gather(*(answer(engine, chat()) for _ in range(150)))
    assert {text(response) for response in responses} == {"Héllo"}


@pytest.mark.parametrize(
    "url", ["127.0.0.1:9000", "http://", "http://me:pw@127.0.0.1/v1", "http://127.0.0.1:x/v1"]
)
def test_an_unusable_base_url_is_refused_in_the_settings(url):
    with pytest.raises(ValidationError, match="base_url"):
        model({"type": "openai", "base_url": url})


async def test_llama_cpp_gets_one_call_for_each_choice_in_terms_that_it_reads(server):
    server.lists("model.gguf", owned_by="llamacpp")
    piece = event({"choices": [{"text": "a", "finish_reason": "stop"}]})
    server.streams([piece, *END], path=COMPLETIONS)
    async with engine_on(server, "any name") as engine:
        response = await answer(engine, completion(["x", "y"], n=2, stop="end", seed=7))
    sent = [(body["prompt"], body["seed"], body["stop"], body["top_k"]) for body in server.bodies]
    assert sent == [(prompt, seed, ["end"], 0) for prompt in "xy" for seed in (7, 8)]
    assert (response["usage"]["prompt_tokens"], response["usage"]["completion_tokens"]) == (2, 8)
    assert server.requests[-1].headers["Connection"] == "close"
