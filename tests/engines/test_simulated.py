import asyncio
import statistics
import subprocess
import sys

import pytest
from openai import AsyncOpenAI

from queue_service.engines.protocol import EngineDeadError, PassingError
from queue_service.engines.simulated import expected_text
from queue_service.engines.simulated.server import serve
from queue_service.engines.simulated.slots import Slots
from queue_service.settings.engines import SimulatedArgs
from tests.engines.attempts import answer, chat, endless, model, running, started, text, until_load


def simulated(**args):
    return started(model({"type": "simulated", "args": {"token_seconds": 0} | args}))


@pytest.fixture
async def clock(monkeypatch):
    """The loop's time, which jumps to each timer instead of waiting, and always 3 ms too far."""
    loop, now = asyncio.get_running_loop(), [0.0]
    select = loop._selector.select

    def jump(timeout):
        now[0] += timeout + 0.003 if timeout else 0
        return select(0)

    monkeypatch.setattr(loop, "time", lambda: now[0])
    monkeypatch.setattr(loop._selector, "select", jump)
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
    slots = Slots(1)
    now = await slots.take()
    second, third = asyncio.create_task(slots.take()), asyncio.create_task(slots.take())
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
            with pytest.raises(PassingError):
                await answer(engine, chat("OOPS"))
        assert text(await answer(engine, chat("OOPS"))) == expected_text({"prompt": "OOPS"})
        await until_load(engine, running=0, waiting=0)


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
