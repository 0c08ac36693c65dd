import math
from collections import Counter

import pytest

from benchmarks.ledger_load import fill
from queue_service.consumers.replica.claiming import Claimant
from queue_service.ledger.db import planning
from queue_service.ledger.db.database import open_database
from queue_service.ledger.queue import checkpoints, claims, completion, counters, flows, outbox
from queue_service.ledger.queue.checkpoints import CheckpointWrite, OutputPart
from queue_service.ledger.queue.completion import Completion
from queue_service.ledger.requests import statuses
from queue_service.settings import PostgresSettings
from tests.support.claiming import claim_next

BURST = 6000
READ = """
    SELECT relname, pg_stat_get_blocks_fetched(oid), pg_stat_get_tuples_returned(oid) FROM pg_class
    WHERE relnamespace = 'ledger'::regnamespace
"""
KEPT = "SELECT generic_plans, custom_plans FROM pg_prepared_statements WHERE statement = $1"
PART = OutputPart(number=1, model_fingerprint="weights", text="Hi", token_ids=(1,))


@pytest.fixture
async def alone(ledger_url):
    """Calls in a row get the same connection, and so meet the plans of those before."""
    async with open_database(PostgresSettings(url=ledger_url)) as opened:
        yield opened


async def live(database, holder, count):
    """Every statement that keeps its plan, for some requests that go ahead of all others."""
    await fill(database, "default", count, priority=5, webhook="https://example.com/hook")
    taken = await claim_next(database, holder, count)
    assert await flows.ready_flows(database, "chat", [taken[0].flow]) == []
    await checkpoints.save(database, [CheckpointWrite(c.seq, c.token, PART, True) for c in taken])
    await claims.hand_back(database, {claim.token: claim.seq for claim in taken})
    taken = await claim_next(database, holder, count)
    assert (
        await completion.finish(database, [Completion(c, response=b"{}") for c in taken]) == count
    )
    assert len(await statuses.known(database, "default", [c.request_id for c in taken])) == count
    _, arrived = await counters.unfinished_and_arrived(database, [c.request_id for c in taken])
    assert len(arrived) == count
    for kind in ("webhook", "topic"):
        rules = {"busy": {}, "per_destination": count, "limit": count, "seconds": 60}
        owed = await outbox.take(database, kind, **rules)
        assert len(owed) == count
        await outbox.remove(database, [delivery.id for delivery in owed])


async def read_so_far(*databases):
    """The pages and the rows of each table and index."""
    for database in databases:
        await database.fetch("SELECT pg_stat_force_next_flush()")
    found = await databases[0].fetch(READ)
    return Counter({(r[0], "pages"): r[1] for r in found} | {(r[0], "rows"): r[2] for r in found})


@pytest.mark.parametrize("history", [0, 3, 300])
async def test_plans_from_an_empty_queue_read_no_more_after_a_burst(
    alone, ledger_url, new_holder, monkeypatch, history
):
    monkeypatch.setattr(planning, "KEPT_SECONDS", math.inf)
    holder = await new_holder()
    async with open_database(PostgresSettings(url=ledger_url)) as other:
        for (table,) in await other.fetch("SELECT relid::regclass::text FROM pg_stat_user_tables"):
            await other.fetch(f"ALTER TABLE {table} SET (autovacuum_enabled = off)")
        if history:
            await live(other, holder, history)
            await other.fetch("VACUUM ANALYZE")
        await live(alone, holder, 1)
        # Of the burst, a third has ended, a third runs and has checkpoints, and a third waits.
        await fill(other, "bulk", BURST)
        claimant = Claimant(other, await new_holder())
        ended, running = await claimant.claim(BURST // 3), await claimant.claim(BURST // 3)
        await completion.finish(other, [Completion(claim, response=b"{}") for claim in ended])
        await checkpoints.save(
            other, [CheckpointWrite(c.seq, c.token, PART, True) for c in running]
        )
        await flows.move_heads(other)
        before = await read_so_far(alone, other)
        await live(alone, holder, 20)
        read = await read_so_far(alone, other) - before
    assert read["queue_pk", "rows"] >= 20
    assert {what: count for what, count in read.items() if count > 20 * 40} == {}


async def test_only_a_statement_that_asks_keeps_its_plan_and_not_for_long(alone, monkeypatch):
    statement = "SELECT count(*) FROM ledger.queue WHERE seq = $1"
    for keep_plan in (True, False, True, True, False):
        await alone.fetch(statement, 1, keep_plan=keep_plan)
    assert tuple((await alone.fetch(KEPT, statement))[0]) == (3, 2)

    # An immutable function is called once for each plan, so this one shows when that was made.
    await alone.fetch(
        "CREATE FUNCTION planned_at() RETURNS timestamptz IMMUTABLE LANGUAGE plpgsql "
        "AS 'BEGIN RETURN clock_timestamp(); END'"
    )

    async def planned_at():
        return (await alone.fetch("SELECT planned_at(), $1::int", 1, keep_plan=True))[0][0]

    first = await planned_at()
    assert await planned_at() == first
    now = planning.time.monotonic()
    monkeypatch.setattr(planning, "time", type("Later", (), {"monotonic": lambda: now + 60}))
    assert await planned_at() > first
