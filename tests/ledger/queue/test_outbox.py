import asyncio
from collections import Counter

import pytest

from queue_service.ledger.queue import completion, outbox
from queue_service.ledger.queue.completion import Completion
from tests.support.claiming import claim_next
from tests.support.reading import page_of


@pytest.fixture
def owe(database, admit, new_holder):
    async def owe(*urls):
        await admit(*({"webhook": url} for url in urls))
        taken = await claim_next(database, await new_holder(), len(urls))
        await completion.finish(database, [Completion(claim, response=b"{}") for claim in taken])

    return owe


async def take(database, **changes):
    rules = {"busy": {}, "per_destination": 3, "limit": 100, "seconds": 60} | changes
    return await outbox.take(database, "webhook", **rules)


async def test_a_destination_is_a_host_and_port_with_a_limit_of_its_own(database, owe):
    await owe(*(f"https://user:pw@A.example/{i}?q" for i in range(9)), "http://a.example:81?x=@y")
    taken = await take(database, busy={"default a.example": 1})
    assert Counter(owed.destination for owed in taken) == {
        "default a.example": 2,
        "default a.example:81": 1,
    }


async def test_destinations_take_turns_at_the_last_free_slots(database, owe):
    await owe(*["http://a.example"] * 3)
    await owe("http://z.example")
    assert {owed.destination for owed in await take(database, limit=2)} == {
        "default a.example",
        "default z.example",
    }


async def test_what_a_dead_process_had_taken_falls_due_again(database, owe):
    await owe("http://a.example")
    [first] = await take(database, seconds=0)
    await outbox.release_postponed(database)
    [second] = await take(database)
    assert (second.id, second.tries) == (first.id, 2)
    await outbox.release_postponed(database)
    assert await take(database) == []


async def test_a_redelivery_is_due_at_once_and_outlives_the_try_before_it(database, owe):
    await owe("http://a.example")
    await database.fetch("UPDATE ledger.outbox SET created_at = now() - interval '71 hours'")
    [first] = await take(database, seconds=3600)
    calls = (outbox.redeliver(database, "default", first.status["id"]) for _ in range(8))
    assert all(await asyncio.gather(*calls))
    await outbox.remove(database, [first.id])
    [again] = await take(database)
    assert (again.tries, again.destination, again.status) == (1, "default a.example", first.status)
    assert again.age < 3600


async def test_only_an_ended_request_with_a_webhook_is_redelivered(database, owe, admit):
    await owe("http://a.example", None)
    [ours] = await take(database)
    [plain], _ = await page_of(database, "default", limit=1)
    [queued] = await admit({"webhook": "http://a.example"})
    assert not await outbox.redeliver(database, "other", ours.status["id"])
    assert not await outbox.redeliver(database, "default", plain["id"])
    assert not await outbox.redeliver(database, "default", queued)
    assert await take(database) == []


async def test_a_tenant_with_too_many_open_deliveries_is_passed_over(database, admit, new_holder):
    for tenant in ("hung", "other"):
        await admit({"webhook": "http://a.example"}, tenant=tenant)
    taken = await claim_next(database, await new_holder(), 2)
    await completion.finish(database, [Completion(claim, response=b"{}") for claim in taken])
    [owed] = await take(database, full_tenants=["hung"])
    assert owed.status["tenant"] == "other"
