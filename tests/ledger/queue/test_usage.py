import asyncio
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from queue_service.ledger.queue import claims, completion, usage
from queue_service.ledger.queue.completion import Completion
from queue_service.ledger.requests import retention
from queue_service.protocol.status import END_STATES
from queue_service.protocol.usage import Usage
from queue_service.settings.prices import Price
from tests.support.claiming import claim_next

PRICES = {"chat": Price(input=2, cached_input=0.5, output=10)}
USED = Usage(1000, 400, 100, 30)
COST = Decimal("0.0024")


@pytest.fixture
def serve(database, admit, new_holder):
    async def serve(count=1, tenant="default", model="chat"):
        await admit(*[{"model": model}] * count, tenant=tenant)
        taken = await claim_next(database, await new_holder(model=model), count)
        await completion.finish(database, [Completion(c, None, b"{}", usage=USED) for c in taken])

    return serve


async def report(database, *group_by, prices=PRICES):
    now = datetime.now(UTC)
    span = {"since": now - timedelta(days=1000), "until": now + timedelta(days=1)}
    return await usage.report(
        database, usage.ReportQuery(group_by=group_by, limit=99, **span), prices
    )


async def test_each_end_state_counts_once_and_a_lost_claim_never(database, admit, new_holder):
    await admit({}, {}, {})
    holder = await new_holder()
    stale = await claim_next(database, holder, 3)
    await claims.give_up(database, dict.fromkeys(stale, False))
    good, bad, unwanted = await claim_next(database, holder, 3)
    await admit({"expires_in": 0.001})
    await completion.cancel(database, [unwanted.seq])
    written = [Completion(c, None, b"{}", usage=USED) for c in (*stale, good, unwanted)]
    for _ in range(2):
        await completion.finish(
            database, [*written, Completion(bad, None, None, "engine_error", "No.")]
        )
        await completion.expire(database)

    # The cancelled one had made its whole answer.
    counts = dict.fromkeys(END_STATES, 1) | {name: 2 * n for name, n in USED._asdict().items()}
    assert await usage.totals(database) == [
        usage.UsageTotal(tenant="default", model="chat", **counts)
    ]


async def test_totals_outlast_roll_up_erasure_and_retention(database, serve):
    await serve(3)
    before = await usage.totals(database)
    await database.fetch("UPDATE ledger.meters SET hour = hour - interval '3 days'")
    await usage.roll_up(database, PRICES)
    await database.fetch("DELETE FROM ledger.outbox")
    await retention.erase_old(database, age=0, keep_id=1, after=None)
    assert not await database.fetch("SELECT FROM ledger.results")
    assert await usage.delete_old(database, 3 * 86_400) == 0
    assert (await report(database))[0]["succeeded"] == 3

    assert await usage.delete_old(database, 2 * 86_400) == 1
    assert (await report(database))[1] == []
    assert await usage.totals(database) == before


async def test_a_new_price_leaves_the_past_as_it_was(database, serve):
    await serve()
    assert (await report(database))[0]["cost"] == COST
    await usage.roll_up(database, PRICES)
    await serve()

    dearer = {"chat": Price(input=100)}
    assert (await report(database, prices=dearer))[0]["cost"] == COST + Decimal("0.1")
    await usage.roll_up(database, dearer)
    assert (await report(database, prices={}))[0]["cost"] == COST + Decimal("0.1")


async def test_tokens_with_no_price_are_told_apart_from_free_ones(database, serve):
    await serve(model="other")
    await serve()
    await usage.roll_up(database, {})
    await serve()
    await usage.roll_up(database, PRICES)

    total, groups = await report(database, "model")
    costs = [(row["model"], row["cost"], row["unpriced_tokens"]) for row in (total, *groups)]
    assert costs == [("", COST, 2200), ("chat", COST, 1100), ("other", None, 1100)]


async def test_writers_and_roll_ups_at_once_lose_nothing_and_totals_never_fall(
    database, admit, new_holder
):
    for tenant in "abc":
        await admit(*[{}] * 80, tenant=tenant)
    taken = await claim_next(database, await new_holder(), 240)
    taken.sort(key=lambda claim: claim.request_id)

    async def write(share):
        for start in range(0, len(share), 3):
            group = [Completion(c, None, b"{}", usage=USED) for c in share[start : start + 3]]
            await completion.finish(database, group)

    async def roll_up():
        seen = []
        while not writing.done():
            await usage.roll_up(database, PRICES)
            seen.append(sum(total.succeeded for total in await usage.totals(database)))
        assert seen == sorted(seen)

    writing = asyncio.gather(*(write(taken[n::4]) for n in range(4)))
    await asyncio.gather(writing, roll_up(), roll_up())
    assert [total.succeeded for total in await usage.totals(database)] == [80] * 3
    assert (await report(database))[0]["cost"] == 240 * COST
