import asyncio

import pytest

from queue_service.ledger.db import notifier
from queue_service.ledger.fleet import fleet
from queue_service.ledger.queue import completion
from queue_service.ledger.queue.completion import Completion
from queue_service.ledger.requests import cancellation, retention
from queue_service.protocol import ids
from tests.support.claiming import claim_next
from tests.support.reading import status_of


async def state(database, request_id):
    return (await status_of(database, "default", request_id))["status"]


async def test_a_cancel_is_a_completion_like_any_other_and_happens_once(
    database, admit, new_holder
):
    running, queued = await admit({"webhook": "https://a.example/"}, {})
    [claim] = await claim_next(database, await new_holder(), 1)
    for request_id in (running, queued, running):
        await cancellation.cancel(database, "default", request_id)
        assert await state(database, request_id) == "cancelled"
    assert await completion.finish(database, [Completion(claim, response=b"{}")]) == 0
    owed = await database.fetch("SELECT kind FROM ledger.outbox ORDER BY kind")
    assert [row["kind"] for row in owed] == ["topic", "topic", "webhook"]
    assert await fleet.backlog(database) == {}


async def test_an_early_cancel_is_honoured_for_its_own_tenant_alone(database, admit, new_holder):
    ours, meddled_with = (ids.from_key("default", key) for key in "ab")
    await cancellation.cancel(database, "default", ours)
    await cancellation.cancel(database, "other", meddled_with)
    await admit({"idempotency_key": "a"}, {"idempotency_key": "b"})
    await cancellation.cancel(database, "other", meddled_with)
    assert [await state(database, i) for i in (ours, meddled_with)] == ["cancelled", "queued"]
    assert await fleet.backlog(database) == {"chat": (1, 0)}


async def test_no_cancel_is_lost_in_a_race_with_admission(database, admit):
    for key in map(str, range(40)):
        request_id = ids.from_key("default", key)
        await asyncio.gather(
            admit({"idempotency_key": key}), cancellation.cancel(database, "default", request_id)
        )
        assert await state(database, request_id) == "cancelled"
    assert await database.fetch("SELECT FROM ledger.tombstones") == []


@pytest.mark.parametrize("how", ["cancel", "erase", "expire"])
async def test_the_replica_is_told_when_its_request_is_taken_away(database, admit, new_holder, how):
    [request_id] = await admit({})
    holder = await new_holder()
    await claim_next(database, holder, 1)
    heard = asyncio.Queue()
    async with database.session() as listener:
        await listener.add_listener(notifier.READY, lambda *call: heard.put_nowait(call[-1]))
        if how == "cancel":
            await cancellation.cancel(database, "default", request_id)
        elif how == "erase":
            await retention.erase(database, "default", request_id, keep_id=60)
        else:
            await database.fetch("UPDATE ledger.queue SET expires_at = now()")
            await completion.expire(database)
        assert await asyncio.wait_for(heard.get(), 30) == str(holder.id)
