"""The rules of an API process's budgets, with no server."""

import asyncio
import random

import pytest

from queue_service.base import memory
from queue_service.base.memory import (
    LARGE_BUDGET_BYTES,
    MemoryBudgetError,
    MemoryBudgets,
    Reservations,
)

MIB = 1 << 20


async def ask(budgets, tenant, size, purpose="body", holder=None):
    """Start to reserve, and give the holder and the task once it has got as far as it can."""
    holder = holder or Reservations(budgets, tenant)
    task = asyncio.create_task(holder.reserve(purpose, size))
    await settle()
    return holder, task


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


async def test_a_tenant_gets_its_share_in_order_and_smaller_calls_and_others_go_on():
    budgets = MemoryBudgets()
    calls = [await ask(budgets, "a", size * MIB) for size in (10, 10, 10, 16, 2)]
    assert [task.done() for _, task in calls] == [True, True, True, False, False]
    for tenant, size in (("a", 1000), ("a", MIB), ("b", 16 * MIB)):
        assert (await ask(budgets, tenant, size))[1].done()

    for holder, _ in calls[:2]:
        holder.release_all()
    await settle()
    assert all(task.done() for _, task in calls)


async def test_four_tenants_that_take_all_they_can_leave_room_for_a_fifth():
    budgets = MemoryBudgets()
    calls = [await ask(budgets, tenant, 16 * MIB) for tenant in "abcd" for _ in range(8)]
    assert (await ask(budgets, "e", 16 * MIB))[1].done()
    for _, task in calls:
        task.cancel()


async def test_streams_get_their_copies_though_their_feeds_fill_the_budget():
    budgets = MemoryBudgets()
    feeds = [Reservations(budgets, tenant, is_for_feed=True) for tenant in "ab"]
    for feed in feeds:
        await feed.reserve("answer", 70 * MIB)
    copies = [await ask(budgets, tenant, 70 * MIB) for tenant in "aba"]
    assert [task.done() for _, task in copies] == [True, False, False]

    copies.pop()[1].cancel()
    for holder in (copies[0][0], feeds[0]):
        holder.release_all()
    await settle()
    assert copies[1][1].done()


async def test_a_wait_ends_in_a_refusal_and_leaves_nothing(monkeypatch):
    monkeypatch.setattr(memory, "WAIT_SECONDS", 0.01)
    monkeypatch.setattr(memory, "MAX_WAITING", 1)
    budgets = MemoryBudgets()
    first, _ = await ask(budgets, "a", 200 * MIB)
    (_, late), (_, surplus) = [await ask(budgets, "a", 2 * MIB) for _ in range(2)]
    assert isinstance(surplus.exception(), MemoryBudgetError)
    with pytest.raises(MemoryBudgetError):
        await late
    first.release_all()
    assert budgets.large.used == 0


@pytest.mark.parametrize("seed", range(5))
async def test_calls_that_grow_or_leave_never_deadlock_pass_the_limit_or_leak(seed):
    draw, budgets, most = random.Random(seed), MemoryBudgets(), 0

    async def call(tenant):
        nonlocal most
        holder = Reservations(budgets, tenant)
        try:
            for purpose in draw.choices(["body", "answer"], k=3):
                await holder.reserve(purpose, draw.choice([1000, MIB, 3 * MIB, 16 * MIB]))
                most = max(most, budgets.large.used)
                await asyncio.sleep(0)
        finally:
            holder.release_all()

    tasks = [asyncio.create_task(call(draw.randrange(12))) for _ in range(300)]
    for task in draw.sample(tasks, 60):
        await asyncio.sleep(0)
        task.cancel()
    _, stuck = await asyncio.wait(tasks, timeout=10)
    assert not stuck
    assert not any(task.exception() for task in tasks if not task.cancelled())
    assert LARGE_BUDGET_BYTES <= most <= LARGE_BUDGET_BYTES + 32 * MIB
    assert budgets.large.used == budgets.medium.used == 0
