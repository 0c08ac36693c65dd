"""An adapter's requests are listed under its name, and queued and measured with its model's."""

import pytest

from queue_service.consumers.maintenance.estimator import RateEstimator
from queue_service.consumers.maintenance.sampler import HistorySampler
from queue_service.consumers.replica.claiming import Claimant
from queue_service.ledger.queue import completion, leases
from queue_service.ledger.requests import statuses
from queue_service.ledger.stats import demand, health, history, queue_stats
from queue_service.protocol.selector import Selector
from queue_service.protocol.usage import Usage
from queue_service.scheduling.adapters import AdapterTurns
from queue_service.settings import parse_settings
from tests.support.ledger import SETTINGS
from tests.support.service import simulated

ADAPTERS = {"adapters": {"sql": "sql"}}
WITH_SQL = parse_settings({"models": [simulated() | ADAPTERS]})
MOVED = parse_settings({"models": [simulated(), simulated("other") | ADAPTERS]})
SQL = {"model": "sql"}
MIB = 1 << 20


def claimant_for_sql(database, holder, max_bytes=64 * MIB):
    return Claimant(database, holder, max_bytes, AdapterTurns(["sql"], 1))


async def test_queued_requests_are_listed_by_their_adapter(database, admit):
    plain, adapted = await admit({}, SQL, settings=WITH_SQL)
    for model, request_id in {"chat": plain, "sql": adapted}.items():
        selector = Selector(model=model, status="queued")
        page = await statuses.listing(database, "default", selector, limit=9)
        assert [status["id"] for status in page.data] == [request_id]


async def test_history_and_timings_count_an_adapter_with_its_model(database, admit, new_holder):
    sampler = HistorySampler(database, WITH_SQL.base_models)
    await sampler.sample()
    await admit({}, SQL, settings=WITH_SQL)
    held = await claimant_for_sql(database, await new_holder()).claim(2)
    done = [completion.Completion(claim, response=b"{}", usage=Usage(3, 0, 7, 0)) for claim in held]
    assert await completion.finish(database, done) == 2
    await sampler.sample()
    [point] = (await history.read(database, 60)).of("chat")
    assert (point.ending, point.tokens) == pytest.approx((point.arriving, 10 * point.arriving))
    assert [t.model for t in await health.timings(database, WITH_SQL.base_models)] == ["chat"]


async def test_a_removed_or_moved_adapter_asks_for_no_replicas(database, admit):
    await admit({}, SQL, SQL, settings=WITH_SQL)
    for settings, queued in [(WITH_SQL, 3), (SETTINGS, 1), (MOVED, 1)]:
        found = (await demand.read(database, settings))["chat"]
        assert (found.queued, found.retrying) == (queued, 0)


async def test_replicas_that_idle_beside_a_removed_adapter_are_not_measured_as_slow(
    database, admit, new_holder
):
    holder = await new_holder()
    holder.state = "ready"
    await leases.renew(database, holder, 60)
    await admit(SQL, settings=WITH_SQL)
    for settings, is_timed in [(SETTINGS, False), (WITH_SQL, True)]:
        estimator = RateEstimator(database, settings.base_models)
        for _ in range(3):
            await estimator.update()
        stats, _ = await queue_stats.read(database, "chat")
        assert (stats.speed.count > 0) == is_timed


async def test_a_large_request_keeps_its_adapters_turn_while_it_waits_for_memory(
    database, admit, new_holder
):
    claimant = claimant_for_sql(database, await new_holder(), max_bytes=MIB)
    await admit(*[{"user": "a" * (MIB // 3)}] * 9, tenant="many", settings=WITH_SQL)
    held = await claimant.claim(2)
    await admit(SQL | {"user": "a" * MIB}, settings=WITH_SQL)
    claimant.notice()
    assert await claimant.claim(9) == []
    started = []
    while held and "sql" not in started:
        claimant.close(held.pop(0).token)
        held += (taken := await claimant.claim(9))
        started += [claim.adapter for claim in taken]
    assert started in (["sql"], ["", "sql"])
