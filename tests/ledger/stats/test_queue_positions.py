import asyncio
import random

import pytest

from queue_service.api.reads.positions import QueuePositions
from queue_service.consumers.maintenance.estimator import RateEstimator
from queue_service.ledger.queue import claims, completion, flows, leases
from queue_service.ledger.stats import queue_positions, queue_stats
from queue_service.ledger.stats.queue_stats import Mean, QueueStats
from queue_service.protocol import ids
from queue_service.protocol.status import status_document
from queue_service.scheduling import forecast
from tests.support.claiming import claim_next


def queued(request_ids):
    return [status_document(id=i, status="queued") for i in request_ids]


@pytest.fixture
def place(database):
    places = QueuePositions(database)

    async def place(request_ids, field="position"):
        await places.add(statuses := queued(request_ids))
        return [status[field] for status in statuses]

    return place


@pytest.fixture
def new_replica(database, new_holder):
    async def new_replica():
        holder = await new_holder()
        holder.state = "ready"
        await leases.renew(database, holder, 60)
        return holder

    return new_replica


async def cancel(database, request_ids):
    statement = "SELECT seq FROM ledger.requests WHERE id = ANY ($1)"
    rows = await database.fetch(statement, [ids.to_uuid(i) for i in request_ids])
    await completion.cancel(database, [row["seq"] for row in rows])


async def publish_one_request_a_second(database):
    stats = QueueStats(speed=Mean(total=50, count=1), has_speed=True, size=Mean(total=50, count=1))
    await queue_stats.publish(database, {"chat": stats.model_dump_json().encode()})


async def test_positions_move_at_once_on_a_cancel_and_a_claim(database, admit, place, new_holder):
    a, b, c, d, e = await admit(*[{}] * 5)
    assert await place([a, b, c, d, e]) == [1, 2, 3, 4, 5]
    assert await place([a, e], "eta_seconds") == [None, None]
    await cancel(database, [b])
    assert await place([e, b, c]) == [4, None, 2]
    holder = await new_holder()
    await claim_next(database, holder, 2)
    assert await place([d, e]) == [1, 2]
    await claims.resign(database, holder)
    assert await place([a, c, d, e]) == [1, 2, 3, 4]


@pytest.mark.parametrize("seed", range(3))
async def test_positions_are_the_order_in_which_a_replica_claims(
    database, admit, place, new_holder, seed
):
    chance, request_ids = random.Random(seed), []
    await flows.set_weights(database, {"b": 2, "c": 4})
    await admit({"model": "other"})
    for tenant in chance.choices(["default", "b", "c"], k=12):
        asked = [{"priority": chance.choice([-1, 0])} for _ in range(chance.randint(1, 9))]
        request_ids += await admit(*asked, tenant=tenant)
    positions = dict(zip(request_ids, await place(request_ids), strict=True))
    assert sorted(positions.values()) == list(range(1, len(request_ids) + 1))
    holder = await new_holder()
    for count in chance.sample(range(1, len(request_ids)), 6):
        taken = {claim.request_id for claim in await claim_next(database, holder, count)}
        # Three tenants can be tied, and a replica breaks that tie by who had the last turn.
        assert all(positions[i] <= count + 2 for i in taken)
        assert all(i in taken for i, position in positions.items() if position <= count - 2)
        await database.fetch(
            "UPDATE ledger.queue SET claim = NULL, replica = NULL, is_fresh = true"
        )


async def test_a_paused_request_has_no_position_and_delays_no_other(database, admit, place):
    held, free = await admit({}, {}, tenant="held"), await admit({}, {})
    await database.fetch("INSERT INTO ledger.pauses VALUES ('held', '', '', '', true)")
    assert await place(held + free) == [None, None, 1, 2]
    assert await place(held + free, "paused") == [True, True, False, False]


async def test_the_eta_follows_the_number_of_ready_replicas(
    database, admit, place, new_holder, new_replica
):
    last = (await admit(*[{}] * 11))[-1:]
    await publish_one_request_a_second(database)
    await new_holder()
    assert await place(last, "eta_seconds") == [None]
    for expected in (10.5, 5.25):
        await new_replica()
        assert await place(last, "eta_seconds") == [expected]


async def test_a_retry_stands_behind_what_starts_before_it_is_due(
    database, admit, place, new_replica
):
    first, second, *_ = await admit(*[{}] * 100)
    await publish_one_request_a_second(database)
    [claim] = await claim_next(database, await new_replica(), 1)
    await claims.postpone(database, {claim: 50})
    assert await place([first, second]) == [pytest.approx(48, abs=3), 1]
    assert await place([first], "eta_seconds") == [pytest.approx(47, abs=3)]


async def test_a_long_flow_is_exact_without_gaps_and_close_with_them(
    database, admit, place, new_holder
):
    request_ids = await admit(*[{}] * 9000)
    await claim_next(database, await new_holder(), 10)
    await RateEstimator(database, {}).update()
    left = request_ids[10:]
    assert await place(left) == list(range(1, 8991))
    gone = {*left[2000:6500], *random.Random(0).sample(left[7500:], 700)}
    await cancel(database, gone)
    left = [i for i in left if i not in gone]
    assert await place(left[:1001]) == list(range(1, 1002))
    for index in (1500, 1999, 2000, 2900, 3400, len(left) - 1):
        assert await place([left[index]]) == [pytest.approx(index + 1, rel=0.04)]
    across = await place(left[1900:2100])
    assert across == pytest.approx(list(range(1901, 2101)), rel=0.06)
    assert across == sorted(set(across))
    [lower] = await admit({"priority": -1})
    assert await place([lower]) == [len(left) + 1]


async def test_more_returned_requests_than_are_counted_still_go_first(
    database, admit, place, new_holder
):
    request_ids, holder = await admit(*[{}] * 1300), await new_holder()
    await claim_next(database, holder, 1200)
    await claims.resign(database, holder)
    assert await place(request_ids) == list(range(1, 1301))


async def test_callers_share_statements_and_outlive_one_who_hangs_up(admit, place, monkeypatch):
    request_ids, reads, read = await admit(*[{}] * 2000), [], queue_positions.read

    async def counted(database, asked):
        reads.append(len(asked))
        return await read(database, asked)

    monkeypatch.setattr(queue_positions, "read", counted)
    leader, *others = [asyncio.create_task(place([i])) for i in request_ids]
    await asyncio.sleep(0)
    leader.cancel()
    assert await asyncio.gather(*others) == [[n] for n in range(2, 2001)]
    assert reads == [1, 1000, 999]


async def test_an_error_costs_the_position_and_not_the_status(database, admit, place, monkeypatch):
    request_ids = await admit({})
    await queue_stats.publish(database, {"chat": b'{"flows": "of another version"}'})
    assert await place(request_ids) == [1]
    monkeypatch.setattr(forecast.Forecast, "place", lambda *_: 1 / 0)
    assert await place(request_ids) == [None]
    monkeypatch.undo()
    assert await place(request_ids) == [1]


async def test_the_estimator_continues_after_a_restart_and_writes_nothing_while_idle(
    database, admit, place, new_replica
):
    async def version():
        return await database.fetch("SELECT xmin::text FROM ledger.outlooks")

    request_ids, estimator = await admit(*[{}] * 10), RateEstimator(database, {})
    taken = await claim_next(database, await new_replica(), 2)
    await estimator.update()
    assert await place(request_ids[-1:], "eta_seconds") == [None]
    await completion.finish(
        database, [completion.Completion(c, response=b"{}", tokens=70) for c in taken]
    )
    await estimator.update()
    [eta] = await place(request_ids[-1:], "eta_seconds")
    assert eta > 0

    estimator = RateEstimator(database, {})
    await estimator.update()
    assert await place(request_ids[-1:], "eta_seconds") == [eta]
    await cancel(database, request_ids)
    await estimator.update()
    written = await version()
    await estimator.update()
    await RateEstimator(database, {}).update()
    assert await version() == written
