import json
from collections import Counter

import pytest

from benchmarks.ledger_load import fill, vacuum_held_back
from queue_service.consumers.replica.claiming import Claimant
from queue_service.ledger.queue import claims, completion, counters, flows
from queue_service.ledger.queue.completion import Completion
from tests.support.claiming import claim_next, square


def tenants_of(taken):
    return Counter(claim.tenant for claim in taken)


async def test_weights_count_from_the_next_read_of_the_flows(database, new_holder):
    for tenant in "ab":
        await fill(database, tenant, 100)
    await flows.set_weights(database, {"a": 3, "gone": 2})
    assert tenants_of(await claim_next(database, await new_holder(), 40)) == {"a": 30, "b": 10}
    await flows.set_weights(database, {})
    assert tenants_of(await claim_next(database, await new_holder(), 40)) == {"a": 20, "b": 20}


async def test_what_a_short_flow_leaves_goes_to_the_others(database, new_holder, admit):
    await fill(database, "bulk", 100)
    await admit({}, {"priority": 1}, {"priority": -1})
    taken = await claim_next(database, await new_holder(), 20)
    assert tenants_of(taken) == {"bulk": 18, "default": 2}


async def test_a_cancelled_backlog_costs_its_tenant_nothing(database, new_holder):
    await fill(database, "a", 500)
    await fill(database, "b", 500)
    claimant = Claimant(database, await new_holder())
    await claimant.claim(2)
    await completion.cancel(database, range(2, 491))
    assert tenants_of(await claimant.claim(20)) == {"a": 10, "b": 10}


async def test_a_retry_goes_first_in_its_flow_but_waits_for_its_turn(database, new_holder):
    await fill(database, "a", 20)
    holder = await new_holder()
    tried = await claim_next(database, holder, 10)
    await fill(database, "b", 20)
    await claims.postpone(database, dict.fromkeys(tried, 0))
    await claims.release_postponed(database)
    taken = await claim_next(database, holder, 8)
    assert tenants_of(taken) == {"a": 4, "b": 4}
    assert [c.seq for c in taken if c.tenant == "a"] == [c.seq for c in tried[:4]]


async def test_a_request_that_comes_back_is_found_behind_the_head(database, new_holder):
    await fill(database, "a", flows.HEAD_STEP + 9)
    holder = await new_holder()
    claimant = Claimant(database, holder)
    first, *others = await claimant.claim(flows.HEAD_STEP)
    await flows.move_heads(database)
    assert await database.fetch("SELECT FROM ledger.flows WHERE head = $1", flows.HEAD_STEP)
    await square(database, holder, [claim.token for claim in others])
    assert [c.seq for c in await claimant.claim(2)] == [first.seq, others[-1].seq + 1]


async def test_a_row_that_was_locked_is_not_left_behind(database, new_holder):
    await fill(database, "a", 3)
    claimant = Claimant(database, await new_holder())
    async with database.transaction(1) as connection:
        await connection.execute("SELECT FROM ledger.queue WHERE seq = 1 FOR UPDATE")
        assert [claim.seq for claim in await claimant.claim(1)] == [2]
    claimant.notice()
    assert [claim.seq for claim in await claimant.claim(9)] == [1, 3]


async def test_an_emptied_flow_takes_new_requests_past_its_head(database, new_holder):
    await fill(database, "a", flows.HEAD_STEP)
    await completion.cancel(database, range(1, flows.HEAD_STEP + 1))
    await flows.move_heads(database)
    await fill(database, "a", 1)
    assert len(await claim_next(database, await new_holder(), 9)) == 1


async def test_only_a_flow_that_stays_empty_is_closed(database, new_holder):
    holder = await new_holder()

    async def serve(tenant):
        await fill(database, tenant, 1)
        [claim] = await claim_next(database, holder, 1)
        await completion.finish(database, [Completion(claim, response=b"{}", tokens=7)])

    for tenant in ("idle", "now and then"):
        await serve(tenant)
    await fill(database, "running", 1)
    await claim_next(database, holder, 1)
    empty = await flows.close_idle(database, {})
    await serve("now and then")
    await flows.close_idle(database, empty)
    assert await counters.unfinished_by_tenant(database) == {"now and then": 0, "running": 1}
    await serve("idle")
    [sums] = await database.fetch("SELECT sum(served), sum(tokens) FROM ledger.counters")
    assert tuple(sums) == (3, 21)


@pytest.mark.parametrize("statement", ["survey", "take"])
@pytest.mark.long
async def test_dead_rows_under_an_open_snapshot_are_not_read(database, new_holder, statement):
    await fill(database, "a", 20_100)
    holder = await new_holder()

    async def pages():
        [flow] = await database.fetch("SELECT id, head FROM ledger.flows")
        asked = {
            "survey": (flows.READY, "chat"),
            "take": (claims._TAKE, holder.id, [flow["id"]], [flow["head"]], [1], [0], 0, 1, 1),
        }
        text, *arguments = asked[statement]
        explain = f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {text}"
        [[report]] = await database.fetch(explain, *arguments)
        plan = json.loads(report)[0]["Plan"]
        return plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]

    async with vacuum_held_back(database):
        at_first = await pages()
        await completion.cancel(database, range(1, 20_001))
        assert await pages() > at_first + 200
        await flows.move_heads(database)
        assert await pages() < at_first + 20


async def test_a_running_request_expires_ahead_of_a_backlog_that_was_due_first(
    database, new_holder
):
    await fill(database, "running", 1)
    holder = await new_holder()
    await claim_next(database, holder, 1)
    await fill(database, "backlog", 2 * completion.EXPIRY_GROUP)
    await database.fetch("UPDATE ledger.queue SET expires_at = now() - seq * interval '1 s'")
    await completion.expire(database)
    left = await counters.unfinished_by_tenant(database)
    assert left == {"running": 0, "backlog": completion.EXPIRY_GROUP}
