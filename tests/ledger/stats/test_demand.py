import json
from datetime import UTC, datetime

import pytest

from queue_service.acceptance.rules import Arrival, accept
from queue_service.ledger.batches import batch_work, batches
from queue_service.ledger.queue import admission, claims, completion, pauses
from queue_service.ledger.queue.pauses import Scope
from queue_service.ledger.stats import deadlines, demand, queue_stats
from queue_service.ledger.stats.queue_stats import FlowStats, Mean, QueueStats
from queue_service.protocol import ids
from queue_service.settings import parse_settings
from tests.support.claiming import claim_next
from tests.support.ledger import SETTINGS


async def chat(database, settings=SETTINGS):
    return (await demand.read(database, settings))["chat"]


async def new_batch(database, seconds=3600):
    order = batches.BatchSpec(
        id=ids.fresh_batch(),
        tenant="default",
        fingerprint=b"",
        endpoint="/v1/chat/completions",
        input_file_id="file",
        completion_window="1h",
    )
    await batches.create(database, order, seconds)
    return await batch_work.take(database, "load", 60)


async def admit_lines(database, job, count):
    now, batch_id = datetime.now(UTC), job.batch.id
    arrivals = (
        Arrival("default", now, ids.from_line(batch_id, n + 1), batch_id=batch_id)
        for n in range(count)
    )
    await admission.admit(database, [accept({"prompt": "Hi"}, a, SETTINGS) for a in arrivals], {})


async def test_it_counts_what_is_queued_running_and_retrying_by_model(database, admit, new_holder):
    assert await demand.read(database, SETTINGS) == {}
    await admit(*[{}] * 5, {"model": "other"})
    await claim_next(database, await new_holder(), 2)
    [claim] = await claim_next(database, await new_holder(model="other"), 1)
    await claims.postpone(database, {claim: 60})
    found = await demand.read(database, SETTINGS)
    counts = {model: (d.queued, d.running, d.retrying, d.has_work) for model, d in found.items()}
    assert counts == {"chat": (3, 2, 0, True), "other": (0, 0, 1, True)}


async def test_paused_work_counts_only_while_it_runs(database, admit, new_holder):
    await admit(*[{"expires_in": 60}] * 5)
    [claim] = await claim_next(database, await new_holder(), 1)
    await pauses.pause(database, Scope(tenant="default"), by_admin=False)
    found = await chat(database)
    assert (found.queued, found.running, found.tokens, found.deadlines) == (0, 1, 0, ())
    await completion.finish(database, [completion.Completion(claim=claim, response=b"{}")])
    assert not (await chat(database)).has_work


async def test_each_flow_counts_by_its_own_size(database, admit):
    await admit(*[{}] * 10, tenant="long")
    await admit(*[{}] * 3, tenant="new")
    [name] = [t.name for t in await queue_stats.read_flow_counts(database) if t.tenant == "long"]
    flow = FlowStats(tenant="long", priority=0, size=Mean(total=1000, count=1), arrivals=2)
    speed, size = Mean(total=500, count=1), Mean(total=100, count=1)
    stats = QueueStats(speed=speed, has_speed=True, size=size, flows={name: flow})
    await queue_stats.publish(database, {"chat": stats.model_dump_json().encode()})
    found = await chat(database)
    assert (found.tokens, found.arrivals, found.speed) == (10_300, 2000, 500)
    await pauses.pause(database, Scope(tenant="long"), by_admin=False)
    found = await chat(database)
    assert (found.tokens, found.arrivals) == (300, 0)


async def test_a_deadline_counts_all_that_takes_its_turn_first(database, admit):
    await admit(*[{"expires_in": 60}] * 38)
    await admit(*[{}] * 200, tenant="equal")
    await admit(*[{"priority": 1}] * 20, *[{"priority": -1}] * 50, {"model": "other"})
    deadline = (await chat(database)).deadlines[-1]
    assert deadline.tokens == pytest.approx(37 + 37 + 20, abs=2)
    assert 30 < deadline.seconds <= 60


async def test_the_last_deadline_of_a_long_flow_is_seen_behind_many_sooner_ones(database, admit):
    await admit(*[{"expires_in": 60, "model": "other"}] * deadlines.SOONEST)
    await admit(*[{"expires_in": 600}] * 500)
    assert (await chat(database)).deadlines[-1].tokens == pytest.approx(500, abs=2)


async def test_a_batch_counts_whole_from_its_check_until_it_is_stopped(database, new_holder):
    job = await new_batch(database)
    assert await demand.read(database, SETTINGS) == {}
    await batch_work.begin(database, job, 1000, "chat")
    assert (await chat(database)).unadmitted == 1000
    await admit_lines(database, job, 30)
    [claim] = await claim_next(database, await new_holder(), 1)
    await completion.finish(database, [completion.Completion(claim=claim, response=b"{}")])
    found = await chat(database)
    assert (found.queued, found.unadmitted, found.tokens) == (29, 970, 999)
    [window] = found.deadlines
    assert (window.seconds, window.tokens) == pytest.approx((3600, 999), rel=0.02)
    for scope in (Scope("default", batch_id=job.batch.id), Scope(model="chat")):
        await pauses.pause(database, scope, by_admin=False)
        assert not (await chat(database)).has_work
        await pauses.resume(database, scope, by_admin=False)
        assert (await chat(database)).has_work
    await batches.cancel(database, "default", job.batch.id)
    assert not (await chat(database)).has_work


async def test_lines_that_wait_for_their_tenants_rate_ask_for_no_replicas(database):
    job = await new_batch(database)
    await batch_work.begin(database, job, 1_000_000, "chat")
    await admit_lines(database, job, 30)
    found = await chat(database, parse_settings({"tenants": {"default": {"rate": "60/min"}}}))
    assert (found.backlog, found.tokens) == (30, 30)
    assert found.deadlines[-1].tokens <= 30


async def test_a_batch_of_several_models_counts_by_its_admitted_lines(database):
    job = await new_batch(database)
    await batch_work.begin(database, job, 1000, None)
    await admit_lines(database, job, 30)
    found = await chat(database)
    assert (found.backlog, len(found.deadlines)) == (30, 1)


async def test_the_search_for_deadlines_reads_no_more_of_a_longer_queue(database, admit):
    async def pages():
        among = [tally.id for tally in await queue_stats.read_flow_counts(database)]
        explain = f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {deadlines._SAMPLE}"
        [[report]] = await database.fetch(explain, among)
        plan = json.loads(report)[0]["Plan"]
        return plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]

    await admit(*[{"expires_in": 600}] * 500)
    at_first = await pages()
    await admit(*[{"expires_in": 600}] * 6000)
    assert await pages() < at_first + 20
