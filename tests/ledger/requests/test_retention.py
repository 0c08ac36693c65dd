import asyncio
import random

import pytest

from queue_service.ledger.queue import completion, counters, outbox
from queue_service.ledger.queue.completion import Completion
from queue_service.ledger.requests import cancellation, retention, statuses
from queue_service.protocol import ids
from tests.support.claiming import claim_next
from tests.support.reading import page_of

HOOKED = {"webhook": "https://a.example/"}
COPIES = ("requests", "queue", "checkpoints", "results", "outbox")


async def count(database, table):
    return (await database.fetch(f"SELECT count(*) FROM ledger.{table}"))[0]["count"]


async def erase(database, request_id, tenant="default", keep_id=60):
    await retention.erase(database, tenant, request_id, keep_id=keep_id)


async def finish(database, taken):
    return await completion.finish(database, [Completion(claim, response=b"{}") for claim in taken])


async def sweep(database, age=0):
    after, groups = None, 0
    while after := await retention.erase_old(database, age=age, keep_id=60, after=after):
        groups += 1
    return groups


async def listed(database, **query):
    page, _ = await page_of(database, "default", **{"limit": 1000} | query)
    return [status["id"] for status in page]


async def test_erasing_leaves_no_copy_in_any_state(database, admit, new_holder):
    documents = [HOOKED | {"idempotency_key": key} for key in ("ended", "running", "queued")]
    everyone = [*await admit(*documents), ids.from_key("default", "pending")]
    ended, running = await claim_next(database, await new_holder(), 2)
    await finish(database, [ended])
    await database.fetch("INSERT INTO ledger.checkpoints VALUES ($1, 0, '', '', '')", running.seq)
    for request_id in everyone * 2:
        await erase(database, request_id)
    assert await finish(database, [running]) == 0
    await cancellation.cancel(database, "default", everyone[-1])
    await admit(*documents, {"idempotency_key": "pending"})
    assert [await count(database, table) for table in COPIES] == [0] * len(COPIES)
    assert await counters.unfinished_by_tenant(database) == {"default": 0}
    known = await statuses.known(database, "default", everyone)
    assert known == dict.fromkeys(everyone, statuses.KnownRequest())


async def test_another_tenant_erases_nothing_now_or_later(database, admit):
    [here], later = await admit({}), ids.from_key("default", "k")
    for request_id in (here, later):
        await erase(database, request_id, tenant="other")
    await admit({"idempotency_key": "k"})
    assert await listed(database) == [later, here]
    assert await statuses.ended_among(database, [here, later]) == []
    known = await statuses.known(database, "default", [here, later])
    assert [entry.status["status"] for entry in known.values()] == ["queued"] * 2


async def test_a_duplicate_that_is_admitted_during_the_erasure_stays_out(database, admit):
    [request_id] = await admit({"idempotency_key": "k"})
    await cancellation.cancel(database, "default", request_id)
    async with database.session() as blocker:
        # Holds the erasure up after it has deleted the request, and before it commits.
        await blocker.execute("BEGIN")
        tombstone = "INSERT INTO ledger.tombstones VALUES ($1, 'default', 'cancelled', now())"
        await blocker.execute(tombstone, ids.to_uuid(request_id))
        erasing = asyncio.create_task(erase(database, request_id))
        waiting = (
            "SELECT FROM pg_locks WHERE NOT granted AND pg_blocking_pids(pid) = ARRAY[$1::int]"
        )
        async with asyncio.timeout(30):
            while not await database.fetch(waiting, blocker.get_server_pid()):
                await asyncio.sleep(0.005)
        await admit({"idempotency_key": "k"})
        await blocker.execute("ROLLBACK")
        await erasing
    assert await listed(database) == []


async def test_erasure_in_a_race_with_everything_else(database, admit, new_holder):
    holder, shuffle = await new_holder(), random.Random(1).shuffle

    async def deliver(kind):
        rules = {"busy": {}, "per_destination": 99, "limit": 99, "seconds": 0}
        taken = [owed.id for owed in await outbox.take(database, kind, **rules)]
        await outbox.postpone(database, dict.fromkeys(taken[::2], 0.0))
        await outbox.remove(database, taken[1::2])
        await outbox.release_postponed(database)

    for turn in range(15):
        documents = [HOOKED | {"idempotency_key": f"{turn}/{i}"} for i in range(6)]
        admitted = await admit(*documents)
        taken = await claim_next(database, holder, 5)
        await finish(database, taken[:2])
        await database.fetch("UPDATE ledger.queue SET expires_at = now() WHERE seq % 2 = 0")
        steps = [finish(database, taken), completion.expire(database), admit(*documents)]
        steps += [sweep(database), deliver("topic"), deliver("webhook")]
        for request_id in admitted:
            steps += [erase(database, request_id), erase(database, request_id)]
            steps += [outbox.redeliver(database, "default", request_id)]
            steps += [cancellation.cancel(database, "default", request_id)]
        shuffle(steps)
        await asyncio.gather(*steps)
        assert [await count(database, table) for table in COPIES] == [0] * len(COPIES)
        assert await counters.unfinished_by_tenant(database) == {"default": 0}


async def test_retention_counts_from_the_end_and_skips_what_is_undelivered(
    database, admit, new_holder
):
    owed = await admit(*[HOOKED] * (retention.GROUP + 1))
    _, recent, unfinished = await admit({}, {}, {})
    await finish(database, await claim_next(database, await new_holder(), len(owed) + 2))
    await database.fetch("UPDATE ledger.requests SET created_at = now() - interval '9 days'")
    await database.fetch(
        "UPDATE ledger.results SET finished_at = now() - interval '2 days' + seq * interval '1 s' "
        "WHERE seq <> $1",
        await statuses.seq_of(database, "default", recent),
    )
    await sweep(database, age=86_400)
    assert await count(database, "requests") == len(owed) + 3

    await database.fetch("DELETE FROM ledger.outbox WHERE kind = 'topic'")
    assert await sweep(database, age=86_400) == 2
    assert await listed(database) == [unfinished, recent, *reversed(owed)]

    await database.fetch("DELETE FROM ledger.outbox")
    await sweep(database, age=86_400)
    assert await listed(database) == [unfinished, recent]


async def test_a_group_of_large_requests_is_cut_short(database, admit):
    for request_id in await admit(*[{"prompt": "a" * (9 << 20)}] * 3):
        await cancellation.cancel(database, "default", request_id)
    await database.fetch("DELETE FROM ledger.outbox")
    assert await sweep(database) == 2
    assert await listed(database) == []


async def test_a_key_is_free_again_once_its_tombstone_is_dropped(database, admit):
    documents = [{"idempotency_key": key} for key in "abc"]
    brief, lasting = await admit(*documents[:2])
    await erase(database, brief, keep_id=0)
    await erase(database, lasting)
    # Its record may stay on Kafka for longer than ids are kept.
    await erase(database, ids.from_key("default", "c"), keep_id=0)
    assert await retention.drop_old_tombstones(database) == 1
    await admit(*documents)
    assert await listed(database) == [brief]


async def test_a_listing_continues_from_an_erased_request(database, admit):
    oldest, middle, _ = await admit({}, {}, {})
    await erase(database, middle)
    assert await listed(database, after=middle) == [oldest]
    with pytest.raises(statuses.UnknownCursorError):
        await page_of(database, "other", limit=9, after=middle)
