"""One test for each problem in transformers that `batching.py` works around."""

import asyncio
import threading
from dataclasses import replace

import pytest
import pytest_asyncio
import torch

from queue_service.engines.protocol import (
    EngineDeadError,
    EngineStuckError,
)
from queue_service.engines.transformers import threads
from queue_service.engines.transformers.pooling import Pooling
from queue_service.engines.transformers.sampling import SamplingParams
from tests.support.attempts import (
    EMBEDDING_WEIGHTS,
    answer,
    chat,
    completion,
    embedding,
    endless,
    model,
    running,
    started,
    text,
    until,
)

pytestmark = [pytest.mark.server, pytest.mark.asyncio(loop_scope="module")]
module_fixture = pytest_asyncio.fixture(scope="module", loop_scope="module")


def on(weights, **args):
    return started(model({"type": "transformers", "args": args}, weights=str(weights)))


def scheduler(engine):
    return engine._runner._batcher._manager.batch_processor.scheduler


@module_fixture
async def engine(tiny_weights):
    async with on(tiny_weights) as engine:
        yield engine


async def test_sampling_is_the_default_and_a_seed_repeats_it(engine):
    attempts = [chat(max_tokens=12, seed=seed) for seed in (-7, -7, 8, None, None)]
    texts = [text(r) for r in await asyncio.gather(*(answer(engine, a) for a in attempts))]
    assert texts[0] == texts[1]
    assert len(set(texts)) == 4


async def test_tenants_do_not_share_the_prefix_cache(engine):
    attempts = [replace(completion([9] * 150, max_tokens=2), tenant=tenant) for tenant in "aabb"]
    details = [(await answer(engine, a))["usage"]["prompt_tokens_details"] for a in attempts]
    assert [each["cached_tokens"] for each in details] == [0, 128, 0, 128]


async def test_a_dropped_attempt_leaves_the_batch(engine):
    async def is_empty():
        return not scheduler(engine).has_pending_requests()

    async with running(engine, endless()):
        *_, state = scheduler(engine).active_requests.copy().values()
    await until(is_empty)
    assert len(state.generated_tokens) < 1900


async def test_cancelling_all_that_fills_the_cache_does_not_close_the_engine(tiny_weights):
    async def is_full():
        return scheduler(engine).block_new_requests

    async with on(tiny_weights, cache_tokens=512) as engine:
        long = [completion([number] * 60, ignore_eos=True) for number in range(10, 16)]
        tasks = [asyncio.create_task(answer(engine, attempt)) for attempt in long]
        await until(is_full)
        for task in tasks:
            task.cancel()
        response = await answer(engine, chat(max_tokens=2, ignore_eos=True))
    assert response["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize("embeds", [False, True])
async def test_a_thread_that_hangs_is_reported_by_stop(tiny_weights, monkeypatch, embeds):
    entered, released = threading.Event(), threading.Event()

    def hang(*_):
        entered.set()
        released.wait(30)
        return 0

    monkeypatch.setattr(threads, "STOP_SECONDS", 0.1)
    async with on(EMBEDDING_WEIGHTS if embeds else tiny_weights) as engine:
        monkeypatch.setattr(Pooling, "pool", hang)
        monkeypatch.setattr(SamplingParams, "sample", hang)
        caught = asyncio.create_task(answer(engine, embedding() if embeds else chat()))
        await asyncio.to_thread(entered.wait, 30)
        try:
            with pytest.raises(EngineStuckError):
                await engine.stop()
            with pytest.raises(EngineDeadError):
                await caught
        finally:
            released.set()


async def test_a_crash_in_the_batching_thread_is_a_death(tiny_weights, monkeypatch):
    def crash(*_):
        raise MemoryError("none left")

    async with on(tiny_weights) as engine:
        monkeypatch.setattr(SamplingParams, "sample", crash)
        with pytest.raises(EngineDeadError, match="none left"):
            await answer(engine, chat())
        with pytest.raises(EngineDeadError):
            await engine.load()


async def test_a_row_of_nans_does_not_fail_the_batch(engine, monkeypatch):
    sample = SamplingParams.sample

    def with_nans(params, logits, position):
        return sample(params, logits * torch.nan if params.seed == 13 else logits, position)

    monkeypatch.setattr(SamplingParams, "sample", with_nans)
    attempts = [chat(seed=seed, max_tokens=4, ignore_eos=True) for seed in (13, 14)]
    responses = await asyncio.gather(*(answer(engine, each) for each in attempts))
    assert [response["usage"]["completion_tokens"] for response in responses] == [4, 4]


async def test_a_lost_cancel_is_repeated(engine, monkeypatch):
    async def is_empty():
        return not scheduler(engine).has_pending_requests()

    manager = engine._runner._batcher._manager
    async with running(engine, endless()):
        *_, state = scheduler(engine).active_requests.copy().values()
        monkeypatch.setattr(manager, "cancel_request", lambda _: None)
    monkeypatch.undo()
    await until(is_empty)
    assert len(state.generated_tokens) < 1900


async def test_the_batching_thread_does_not_keep_the_process_alive(tiny_weights):
    async with on(tiny_weights) as engine:
        assert engine._runner._batcher._manager._generation_thread.daemon
