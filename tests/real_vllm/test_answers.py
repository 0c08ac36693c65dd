"""How the engine handles real vLLM's streams, errors and metrics."""

import asyncio
import contextlib
import json

import aiohttp
import pytest

from queue_service.engines.protocol import BadRequestError
from tests.real_vllm import official
from tests.support.attempts import (
    CONTEXT,
    answer,
    chat,
    checked,
    checkpoints,
    completion,
    embedding,
    endless,
    events_of,
    model,
    outcome,
    resumed,
    running,
    started,
    text,
    until,
    until_load,
)
from tests.support.engine_contract import check_last_checkpoints

pytestmark = official.on_one_loop

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
AS_JSON = {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY}}
SHORT = {"temperature": 0, "max_tokens": 6}


async def unstreamed(attempt):
    connector = aiohttp.UnixConnector(official.socket())
    async with aiohttp.ClientSession("http://vllm", connector=connector) as session:
        async with session.post(attempt.url, json=attempt.body, raise_for_status=True) as reply:
            return await reply.json()


def choices(response, number=float):
    """Return the choices without their empty fields."""

    def present(fields):
        return {key: value for key, value in fields.items() if value not in (None, [])}

    return json.loads(json.dumps(response["choices"]), object_hook=present, parse_float=number)


@pytest.mark.parametrize(
    "attempt",
    [
        chat(**SHORT),
        chat(**SHORT, logprobs=True, top_logprobs=2),
        chat(max_tokens=4, n=2, seed=7, temperature=1, top_p=1),
        chat("The capital of France?", temperature=0, max_tokens=12, stop=" is"),
        completion(["Once upon", "猫🦉 猫🦉"], **SHORT),
        completion("Once upon", **SHORT, logprobs=2),
        completion("Once upon", **SHORT, echo=True),
    ],
    ids=["chat", "logprobs", "n", "stop", "prompts", "completion's logprobs", "echo"],
)
async def test_a_stream_is_assembled_as_vllm_would_have_answered(engine, attempt):
    ours, theirs = await answer(engine, attempt), await unstreamed(attempt)
    assert choices(ours) == choices(theirs, lambda word: pytest.approx(float(word), abs=0.01))
    assert outcome(ours) == outcome(theirs)


async def test_an_answer_keeps_to_a_schema(engine):
    attempt = chat("The capital of France?", temperature=0, max_tokens=40, response_format=AS_JSON)
    assert json.loads(text(await answer(engine, attempt)))["city"] in ("Paris", "Rome")


async def test_every_checkpoint_of_an_answer_resumes_to_the_same_end(engine):
    attempt = chat("Name a colour of the sea.", temperature=0, max_tokens=10, stop="never")
    await check_last_checkpoints(engine, attempt, 10)


async def test_an_answer_is_cut_at_the_end_of_the_context_also_when_it_resumes(engine):
    attempt = completion(" red" * (CONTEXT - 8), temperature=0, max_tokens=100, ignore_eos=True)
    events = []
    while not checkpoints(events):  # A fast device may give the answer all at once.
        events = await events_of(engine, attempt)
    whole = checked(attempt, events)
    again, _ = await resumed(engine, attempt, checkpoints(events)[0])
    assert outcome(again) == outcome(whole)
    assert whole["usage"]["total_tokens"] == CONTEXT
    assert whole["choices"][0]["finish_reason"] == "length"


async def test_a_request_may_have_all_its_stop_strings(engine):
    stops = [f"stop {number}" for number in range(32)]
    attempt = chat(**SHORT)
    attempt.body["stop"] = stops  # Its own 16, and the model's.
    assert (await answer(engine, attempt))["usage"]["completion_tokens"] > 0


async def test_tenants_do_not_share_the_prefix_cache(engine):
    responses = [await answer(engine, chat("one two " * 30, t, **SHORT)) for t in "aab"]
    first, again, other = (r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in responses)
    assert (first, other) == (0, 0)
    assert again >= 64
    assert len(set(map(text, responses))) == 1


@pytest.mark.parametrize(
    ("attempt", "code"),
    [
        (embedding(), "unsupported_endpoint"),
        (completion([10**9], max_tokens=1), "invalid_request"),
        (chat(max_tokens=1, logit_bias={"999999": 1}), "invalid_request"),
        (chat(max_tokens=1, min_tokens=2), "invalid_request"),
        (chat(max_tokens=1, structured_outputs={"regex": "("}), "invalid_request"),
        (chat(max_tokens=1, structured_outputs={"json": {"type": "thing"}}), "invalid_request"),
        (
            chat(max_tokens=1, tools=[{"type": "function", "function": {"name": "f"}}]),
            "invalid_request",
        ),
        (chat([{"type": "image_url", "image_url": {"url": "data:,"}}]), "invalid_request"),
        (chat([{"type": "unheard of"}]), "invalid_request"),
        (completion(max_tokens=1, suffix="end"), "invalid_request"),
    ],
    ids=[
        *("route", "token id", "logit_bias", "min_tokens", "regex", "schema", "no tool parser"),
        *("image", "part", "suffix"),
    ],
)
async def test_a_request_that_vllm_refuses_fails_alone_and_at_once(engine, attempt, code):
    async with running(engine, endless()):
        with pytest.raises(BadRequestError) as caught:
            await answer(engine, attempt)
        assert caught.value.code == code
        await until_load(engine, running=1, waiting=0)


async def test_a_full_cache_shows_in_the_load_and_changes_no_answer(engine):
    # Both prompts fit, with a few blocks to spare.
    words = (official.CACHE_BLOCKS - 6) * 16 // 2
    options = {"temperature": 0, "max_tokens": 64, "ignore_eos": True}
    attempts = [completion(f" {word}" * words, **options) for word in ("red", "blue")]
    await until_load(engine, running=0, waiting=0)
    before, usages = await engine.load(), []
    together = asyncio.gather(*(answer(engine, attempt) for attempt in attempts))
    while not together.done():
        usages.append((await engine.load()).cache_usage)
        await asyncio.sleep(0.05)

    async def has_preempted():
        return (await engine.load()).preemptions > before.preemptions

    await until(has_preempted)
    assert before.cache_usage == 0
    assert max(usages) > 0.9
    assert outcome(together.result()[1]) == outcome(await answer(engine, attempts[1]))


async def test_the_openai_engine_knows_it_for_vllm_and_resumes_on_it(engine):
    async def relay(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def forward(reader, writer):
        their_reader, their_writer = await asyncio.open_unix_connection(official.socket())
        await asyncio.gather(relay(reader, their_writer), relay(their_reader, writer))

    async with await asyncio.start_server(forward, "127.0.0.1", 0) as port:
        url = f"http://127.0.0.1:{port.sockets[0].getsockname()[1]}/v1"
        async with started(model({"type": "openai", "base_url": url})) as remote:
            await check_last_checkpoints(remote, chat("The capital of France?", temperature=0), 2)
            async with running(engine, endless()):
                await until_load(remote, running=1, waiting=0)


async def test_a_tool_call_is_assembled_as_vllm_would_have_answered(settings):
    def calls(response):
        [choice] = response["choices"]
        functions = [call["function"] for call in choice["message"]["tool_calls"]]
        named = [(function["name"], json.loads(function["arguments"])) for function in functions]
        return named, choice["finish_reason"]

    tool = {"type": "function", "function": {"name": "visit", "parameters": CITY, "strict": True}}
    options = {"temperature": 0, "max_tokens": 80, "tools": [tool]}
    parser = {"enable_auto_tool_choice": True, "tool_call_parser": "hermes"}
    async with started(settings(args=parser)) as engine:
        for choice in ({"type": "function", "function": {"name": "visit"}}, "required"):
            attempt = chat("Visit the capital of France.", tool_choice=choice, **options)
            ours = calls(await answer(engine, attempt))
            assert ours == calls(await unstreamed(attempt))
            assert ours[0][0][0] == "visit"


async def test_an_embedding_model_refuses_a_chat_and_other_dimensions(embedder):
    codes = []
    for attempt in (chat(), completion(), embedding(dimensions=8)):
        with pytest.raises(BadRequestError) as caught:
            await answer(embedder, attempt)
        codes.append(caught.value.code)
    assert codes == ["unsupported_endpoint", "unsupported_endpoint", "invalid_request"]
