from datetime import timedelta

import pytest

from queue_service.consumers.maintenance.sampler import HistorySampler
from queue_service.ledger.fleet import fleet
from queue_service.ledger.queue import claims, completion, flows, leases, pauses
from queue_service.ledger.requests import retention
from queue_service.ledger.stats import health, history
from queue_service.ledger.stats.history import HistoryPoint
from queue_service.protocol.usage import Usage
from tests.support.claiming import claim_next


async def succeed(database, held):
    done = [completion.Completion(claim, response=b"{}", usage=Usage(3, 0, 7, 0)) for claim in held]
    await completion.finish(database, done)


async def close_flows(database):
    await flows.close_idle(database, await flows.close_idle(database, {}))
    assert not await database.fetch("SELECT FROM ledger.counters")


async def test_the_count_of_arrivals_outlasts_erasure_and_closed_flows(database, admit):
    for total in (2, 4):
        for request_id in await admit({}, {}):
            await retention.erase(database, "default", request_id, keep_id=60)
        assert await fleet.admitted(database) == {"chat": total}
        await close_flows(database)
        assert await fleet.admitted(database) == {"chat": total}


async def test_a_sample_counts_what_came_and_went_in_a_flow_that_is_gone(
    database, admit, new_holder
):
    sampler, holder = HistorySampler(database, {}), await new_holder()
    began = await sampler.sample()
    await admit({}, {}, {})
    await succeed(database, await claim_next(database, holder, 3))
    await close_flows(database)
    await admit({}, {})
    await claim_next(database, holder, 1)
    holder.state = "ready"
    await leases.renew(database, holder, 60)
    seconds = (await sampler.sample() - began).total_seconds()

    for span in (60, 86_400, history.MAX_SECONDS):
        past = await history.read(database, span)
        rates = (5 / seconds, 3 / seconds, 30 / seconds)
        assert past.of("chat") == [pytest.approx((1, 1, 1, *rates))]
        assert past.of("other") == [HistoryPoint()]


async def test_a_cancel_is_no_throughput(database, admit, new_holder):
    sampler = HistorySampler(database, {})
    await sampler.sample()
    await admit({})
    [held] = await claim_next(database, await new_holder(), 1)
    assert await completion.cancel(database, [held.seq]) == 1
    await sampler.sample()
    [step] = (await history.read(database, 60)).of("chat")
    assert step.arriving > step.ending == 0


async def test_idle_time_lowers_a_mean_and_a_second_sampler_does_not_raise_it(database):
    at = await health.clock(database)
    for _ in range(2):
        await history.add(database, at, 1, {"chat": HistoryPoint(queued=8, arriving=4)})
        await history.add(database, at, 3, {"chat": HistoryPoint()})
    assert (await history.read(database, 60)).of("chat") == [HistoryPoint(queued=2, arriving=1)]


async def test_points_and_rows_are_bounded_whatever_the_span(database):
    await database.fetch("""
        INSERT INTO ledger.history
        SELECT step, date_bin(step * interval '1 s', now(), 'epoch') - n * step * interval '1 s',
               model, step, 9 * step, 0, 0, 0, 0, 0
        FROM unnest(ARRAY[5, 60, 600]) step, unnest(ARRAY['', 'chat']) model,
             generate_series(0, 2500) n
    """)
    await history.delete_old(database)
    [[rows]] = await database.fetch("SELECT count(*) FROM ledger.history WHERE model = 'chat'")
    assert rows < 5100
    for span in (60, 1800, 1801, 3600, 10_800, 10_801, 86_400, 108_000, history.MAX_SECONDS):
        past = await history.read(database, span)
        assert span // past.step - 1 <= len(past.sampled) <= history.MAX_POINTS
        assert past.sampled[0] >= past.end - timedelta(seconds=span)
        assert set(past.of("chat")) == {HistoryPoint(queued=9)}


async def test_a_backlog_is_reported_by_tenant_with_its_oldest_wait(database, admit, new_holder):
    await admit({}, {}, {}, {}, tenant="big")
    running, failing = await claim_next(database, await new_holder(), 2)
    await claims.postpone(database, {failing: 600})
    await admit({}, tenant="held")
    await pauses.pause(database, pauses.Scope(tenant="held"), by_admin=True)
    ages = "UPDATE ledger.requests SET created_at = now() - $2 * interval '1 h' WHERE seq = $1"
    await database.fetch(ages, running.seq, 2)
    await database.fetch(ages, failing.seq, 1)

    big, held = await fleet.backlog_by_tenant(database)
    assert (big.tenant, big.queued, big.running, big.retrying, big.paused) == ("big", 3, 1, 1, 0)
    assert big.oldest_wait == pytest.approx(3600, abs=100)
    assert (held.queued, held.paused, held.oldest_wait) == (1, 1, None)
