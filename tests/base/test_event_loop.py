import asyncio
import time

import pytest

from queue_service.base.event_loop import cooperative, every


async def test_other_tasks_run_between_turns(monkeypatch):
    monkeypatch.setattr("queue_service.base.event_loop.TURN_SECONDS", 0)
    order = []
    async for item in cooperative("ab"):
        order.append(item)
        asyncio.get_running_loop().call_soon(order.append, "other")
    assert order == ["a", "other", "b"]


async def test_others_get_many_rounds_of_the_loop_after_a_long_item():
    async def call_with_round_trips():
        for _ in range(10):
            await asyncio.sleep(0.001)

    call, seen = asyncio.create_task(call_with_round_trips()), []
    async for _ in cooperative("ab"):
        seen.append(call.done())
        until = time.thread_time() + 0.4
        while len(seen) == 1 and time.thread_time() < until:
            pass
    assert seen == [False, True]


async def test_periodic_work_survives_only_the_errors_that_it_ignores():
    errors = [KeyError(), KeyError(), ValueError()]

    async def work():
        raise errors.pop(0)

    with pytest.raises(ValueError):
        await every(0, work, ignore=(KeyError,))
