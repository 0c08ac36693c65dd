import asyncio
import hashlib
import os
import resource
import selectors
import statistics
import subprocess
import sys
import threading
from dataclasses import replace

import pytest
from openai import AsyncOpenAI

from queue_service.engines.http.client import open_session
from queue_service.engines.protocol import (
    BadRequestError,
    BusyError,
    Checkpoint,
    EngineDeadError,
    Load,
    TransientError,
)
from queue_service.engines.simulated import expected_text
from queue_service.engines.simulated.batch import Totals
from queue_service.engines.simulated.scheduler import SlotScheduler
from queue_service.engines.simulated.server import serve
from queue_service.settings.engines import SimulatedArgs
from tests.support.attempts import (
    answer,
    chat,
    checkpoints,
    endless,
    events_of,
    model,
    ranking,
    resumed,
    running,
    started,
    text,
    until_load,
)


def simulated(**args):
    return started(model({"type": "simulated", "args": {"token_seconds": 0} | args}))


@pytest.fixture
async def clock(monkeypatch):
    """A fake loop clock that jumps to each timer instead of waiting, and overshoots by 3 ms."""
    loop, now = asyncio.get_running_loop(), [0.0]
    select, thread = selectors.DefaultSelector.select, threading.current_thread()

    def jump(selector, timeout=None):
        if threading.current_thread() is not thread:
            return select(selector, timeout)
        now[0] += timeout + 0.003 if timeout else 0
        return select(selector, 0)

    monkeypatch.setattr(loop, "time", lambda: now[0])
    monkeypatch.setattr(selectors.DefaultSelector, "select", jump)
    return loop.time


async def test_the_answer_is_a_function_of_the_prompt():
    async with simulated() as engine:
        response = await answer(engine, chat("Why?", n=2))
    assert text(response) == text(response, 1) == expected_text({"prompt": "Why?"})
    assert text(response) != expected_text({"prompt": "How?"})


def test_lengths_have_a_long_tail_within_their_bounds():
    args = SimulatedArgs(min_output_tokens=10, max_output_tokens=1000)
    lengths = [len(expected_text({"prompt": str(i)}, args).split()) for i in range(500)]
    assert 10 <= min(lengths) < 15 and 900 < max(lengths) <= 1000
    assert statistics.mean(lengths) > 1.5 * statistics.median(lengths)


async def test_a_shared_prefix_is_cached_for_its_tenant_until_it_is_evicted():
    async def cached(prompt, tenant="a"):
        response = await answer(engine, chat(prompt, tenant))
        return response["usage"]["prompt_tokens_details"]["cached_tokens"]

    async with simulated(cache_tokens=320) as engine:
        assert await cached("x" * 640 + "one") == 0
        assert await cached("x" * 640 + "two") == 160
        assert await cached("x" * 640 + "two", tenant="b") == 0
        assert await cached("y" * 1300) == 0
        assert await cached("x" * 640 + "two") == 0


async def test_lateness_does_not_add_up_over_tokens_or_attempts(clock):
    async with simulated(slots=2, token_seconds=0.01, prefill_token_seconds=0.1) as engine:
        attempts = [chat("12345678", max_tokens=100, ignore_eos=True) for _ in range(100)]
        await asyncio.gather(*(answer(engine, attempt) for attempt in attempts))
    assert clock() == pytest.approx(50 * (2 * 0.1 + 100 * 0.01), abs=0.005)


@pytest.mark.parametrize("args", [{}, {"kv_tokens": 64}])
async def test_scoring_reads_the_query_once_for_each_document(clock, args):
    async with simulated(prefill_token_seconds=1, **args) as engine:
        response = await answer(engine, ranking("12345678", ["a"] * 30))
    assert response["usage"]["prompt_tokens"] == 90 == pytest.approx(clock(), abs=0.1)


async def test_the_start_takes_its_delay(clock):
    async with simulated(start_seconds=90):
        assert clock() == pytest.approx(90, abs=0.005)


async def test_attempts_beyond_the_slots_run_in_order(clock):
    ended = []

    async def run(number):
        await answer(engine, chat(str(number)))
        ended.append(number)

    async with simulated(slots=1, token_seconds=1) as engine:
        await asyncio.gather(*map(run, range(10)))
    assert ended == list(range(10))


async def test_a_waiter_cancelled_as_its_turn_comes_passes_the_slot_on():
    slots = SlotScheduler(1)
    now = await slots.acquire()
    second, third = asyncio.create_task(slots.acquire()), asyncio.create_task(slots.acquire())
    await asyncio.sleep(0)
    slots.release(now)
    second.cancel()
    await third
    assert (slots.running, slots.waiting) == (1, 0)


async def test_the_kill_marker_takes_every_attempt_down():
    async with (
        simulated(slots=2, token_seconds=0.5, faults={"kill_marker": "BOOM"}) as engine,
        running(engine, endless()) as neighbour,
    ):
        with pytest.raises(EngineDeadError):
            await answer(engine, chat("a BOOM b"))
        with pytest.raises(EngineDeadError):
            await anext(neighbour)
        with pytest.raises(EngineDeadError):
            await engine.load()


async def test_the_passing_marker_fails_as_often_as_it_is_told():
    async with simulated(faults={"passing_marker": "OOPS", "passing_times": 2}) as engine:
        for _ in range(2):
            with pytest.raises(TransientError):
                await answer(engine, chat("OOPS"))
        assert text(await answer(engine, chat("OOPS"))) == expected_text({"prompt": "OOPS"})
        await until_load(engine, running=0, waiting=0)


async def test_only_the_tokens_that_are_left_take_time(clock):
    attempt = chat(max_tokens=100, ignore_eos=True)
    async with simulated(token_seconds=1, prefill_token_seconds=0) as engine:
        cut = checkpoints(await events_of(engine, attempt))[89]
        before = clock()
        await resumed(engine, attempt, cut)
    assert clock() - before == pytest.approx(10, abs=0.005)


async def test_a_gap_or_a_repeat_in_a_checkpoint_shows_in_the_text(clock):
    attempt = chat(max_tokens=10, ignore_eos=True)
    async with simulated(token_seconds=1) as engine:
        cut = checkpoints(await events_of(engine, attempt))[4]
        words, ids = cut.text, cut.token_ids
        wrong = [(words[5:], ids[1:]), (words + words[-5:], ids + ids[-1:]), (words[5:], ids)]
        for given in [*wrong, (words, ids[1:]), (words, ids + ids[-1:])]:
            response, _ = await resumed(engine, attempt, Checkpoint(*given))
            assert text(response) != expected_text(attempt.body)


@pytest.mark.parametrize("over_http", [False, True])
async def test_the_trace_has_a_resumed_attempts_true_tokens(tmp_path, over_http):
    args = {"token_seconds": 0.01, "delta_seconds": 0, "trace_folder": str(tmp_path)}
    attempt = chat("Ça va? 猫", max_tokens=8, ignore_eos=True)
    async with serve(SimulatedArgs(**args)) as url:
        remote = started(model({"type": "openai", "base_url": url}))
        async with remote if over_http else simulated(**args) as engine:
            cut = checkpoints(await events_of(engine, attempt))[-1]
            await resumed(engine, attempt, cut)
    lines = [
        line.split("\t") for line in (tmp_path / f"{os.getpid()}.tsv").read_text().splitlines()
    ]
    made = [index for *_, first, end in lines for index in range(int(first), int(end))]
    opening = [0] if over_http else []
    assert made == [*range(8), *opening, *range(len(cut.token_ids), 8)]
    assert {line[1] for line in lines} == {hashlib.sha256("Ça va? 猫".encode()).hexdigest()[:16]}


async def test_the_stall_marker_stops_every_attempt_and_the_progress(clock):
    async with (
        simulated(token_seconds=1, faults={"stall_marker": "HANG"}) as engine,
        running(engine, endless()) as neighbour,
    ):
        tasks = [
            asyncio.create_task(answer(engine, chat("HANG"))),
            asyncio.ensure_future(anext(neighbour)),
        ]
        await asyncio.sleep(0)
        before = await engine.load()
        done, _ = await asyncio.wait(tasks, timeout=1000)
        assert (done, await engine.load()) == (set(), before)
        await engine.stop()
        errors = await asyncio.gather(*tasks, return_exceptions=True)
    assert {type(error) for error in errors} == {EngineDeadError}


async def test_an_engine_that_always_dies_starts_well():
    async with simulated(faults={"dies_always": True}) as engine:
        await until_load(engine, running=0, waiting=0)
        with pytest.raises(EngineDeadError):
            await answer(engine, chat())


async def test_openais_own_client_reads_the_server():
    body = {"model": "simulated", "messages": [{"role": "user", "content": "Hi"}]}
    async with (
        serve(SimulatedArgs(token_seconds=0)) as url,
        AsyncOpenAI(base_url=url, api_key="none") as client,
    ):
        whole = await client.chat.completions.create(**body)
        chunks = [c async for c in await client.chat.completions.create(**body, stream=True)]
    assert whole.choices[0].message.content == expected_text(body)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected_text(body)


def test_importing_the_engines_brings_no_heavy_library():
    program = (
        "import sys, queue_service.engines.simulated, queue_service.engines.weights,"
        " queue_service.engines.transformers.engine;"
        "print(sorted({'torch', 'transformers', 'aiohttp'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def of_length(tokens, prompt="four"):
    return chat(prompt, max_tokens=tokens, ignore_eos=True)


async def test_a_step_takes_longer_with_each_request_in_the_batch(clock):
    timing = {"token_seconds": 0.1, "batch_token_seconds": 0.05, "prefill_token_seconds": 0}
    async with simulated(**timing) as engine:
        seconds = []
        for count in (1, 8):
            since = clock()
            await asyncio.gather(*(answer(engine, of_length(100)) for _ in range(count)))
            seconds.append(clock() - since)
    assert seconds == pytest.approx([15, 50], rel=0.01)


async def test_a_full_cache_preempts_the_newest_which_reads_again_what_was_evicted(clock):
    async with simulated(token_seconds=1, prefill_token_seconds=0, kv_tokens=128) as engine:
        answers = asyncio.gather(*(answer(engine, of_length(90, prompt)) for prompt in "ab"))
        await asyncio.sleep(70)
        load = await engine.load()
        assert (load.running, load.waiting, load.preemptions) == (1, 1, 1)
        assert load.cache_usage == 5 / 8
        texts = [text(response) for response in await answers]
        # The first grew to six blocks of eight, which left the second two of its four.
        assert engine.totals == Totals(2 + 64 - 32, output_tokens=180, steps=90 + 27)
        assert (await engine.load()).cache_usage == 0
    assert texts == [expected_text(of_length(90, prompt).body) for prompt in "ab"]


def cached_tokens(response):
    return response["usage"]["prompt_tokens_details"]["cached_tokens"]


async def test_running_requests_share_a_prefix_within_their_tenant(clock):
    questions = [of_length(10, "text" * 160 + end) for end in "abc"]
    questions.append(replace(questions[0], tenant="other"))
    async with simulated(token_seconds=1, kv_tokens=256) as engine:
        answers = asyncio.gather(*(answer(engine, question) for question in questions))
        await asyncio.sleep(5)
        load = await engine.load()
        assert (load.running, load.waiting, load.cache_usage) == (3, 1, 13 / 16)
        assert [cached_tokens(response) for response in await answers] == [0, 160, 160, 0]


async def test_a_request_finds_only_what_is_cached_when_its_turn_comes():
    prompts = ["text" * 160 + "a", "else" * 200, "text" * 160 + "b"]
    async with simulated(slots=1, kv_tokens=256) as engine:
        answers = await asyncio.gather(*(answer(engine, of_length(1, each)) for each in prompts))
    assert [cached_tokens(response) for response in answers] == [0, 0, 48]


async def test_a_long_prompt_is_read_in_steps_while_the_next_request_waits(clock):
    timing = {"token_seconds": 1, "prefill_token_seconds": 0, "step_tokens": 100}
    async with simulated(kv_tokens=2000, **timing) as engine:
        attempts = of_length(1, "text" * 950), of_length(1)
        answers = asyncio.gather(*(answer(engine, attempt) for attempt in attempts))
        await asyncio.sleep(4.5)
        load = await engine.load()
        assert (load.running, load.waiting, engine.totals) == (1, 1, Totals(500, 0, steps=4))
        await answers
        assert clock() == pytest.approx(10, abs=0.1)


async def test_a_resumed_request_reuses_the_blocks_of_its_earlier_output():
    attempt = of_length(100, "text" * 40)
    async with simulated(token_seconds=0.0001, delta_seconds=0.005, kv_tokens=256) as engine:
        saved = next(c for c in checkpoints(await events_of(engine, attempt)) if c.token_ids[50:])
        *_, last = await events_of(engine, replace(attempt, checkpoint=saved))
        assert engine.totals.prompt_tokens_computed == 40 + (40 + 51) % 16
    assert text(last.response) == expected_text(attempt.body)


async def test_a_request_that_the_cache_could_never_hold_is_refused():
    async with simulated(kv_tokens=100) as engine:
        with pytest.raises(BadRequestError, match="100"):
            await answer(engine, of_length(100))


async def test_leaving_the_batch_frees_its_place_and_a_stop_wakes_the_rest():
    async with simulated(slots=1, token_seconds=0.001, batch_token_seconds=0.001) as engine:
        async with running(engine, endless()):
            waiter = asyncio.create_task(answer(engine, endless()))
            await until_load(engine, 1, 1)
        await until_load(engine, 1, 0)
    with pytest.raises(EngineDeadError):
        await waiter


async def test_the_server_can_hide_its_metrics_and_refuse_past_a_limit():
    limits = {"metrics": False, "max_requests": 1, "retry_after": 7}
    async with (
        serve(SimulatedArgs(server=limits)) as url,
        started(model({"type": "openai", "base_url": url})) as engine,
        running(engine, endless()),
    ):
        with pytest.raises(BusyError) as caught:
            await answer(engine, chat())
        assert caught.value.retry_after == 7
        assert await engine.load() == Load(running=1, waiting=0)


async def test_a_queue_in_a_server_without_metrics_shows_in_the_load():
    async with (
        serve(SimulatedArgs(slots=1, server={"metrics": False})) as url,
        started(model({"type": "openai", "base_url": url})) as engine,
        running(engine, of_length(10_000)),
    ):
        waiters = [asyncio.create_task(answer(engine, chat())) for _ in range(20)]
        # The first 16 in flight are never counted.
        await until_load(engine, 1, 5)
        for waiter in waiters:
            waiter.cancel()
        await until_load(engine, 1, 0)


async def test_a_low_limit_on_open_files_does_not_cap_the_connections():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, before[1]), before[1]))
    try:
        await open_session(None, None).close()
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= min(10_000, before[1])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
