import random
from collections import Counter

import pytest

from queue_service.scheduling.fair import FairScheduler
from queue_service.scheduling.flow import Flow
from queue_service.scheduling.forecast import FlowLoad, Forecast

RATE = 1000


def serve(flows):
    """Return each queued request's position and wait under the real scheduler."""
    scheduler, taken, now, found = FairScheduler(), Counter(), 0.0, {}
    offers = [
        Flow(id=i, tenant=f.tenant, priority=f.priority, weight=f.weight, head=0, oldest=f.oldest)
        for i, f in enumerate(flows)
    ]
    waiting, total = set(), sum(flow.backlog for flow in flows)
    while len(found) < total:
        ready = {i for i, f in enumerate(flows) if f.backlog + f.arrivals * now >= taken[i] + 1}
        scheduler.offer(offers[i] for i in ready - waiting)
        for index in waiting - ready:
            scheduler.withdraw(index)
        waiting = ready
        [index] = scheduler.plan(1)
        scheduler.open(0, index, 0)
        scheduler.close(0, flows[index].size)
        if taken[index] < flows[index].backlog:
            found[flows[index], taken[index]] = (len(found) + 1, now)
        taken[index] += 1
        now += flows[index].size / RATE
    return found


@pytest.mark.parametrize("seed", range(8))
def test_a_forecast_agrees_with_the_real_scheduler(seed):
    chance = random.Random(seed)
    weights = {"a": 1, "b": 2, "c": 4}
    flows = [
        FlowLoad(
            tenant=tenant,
            weight=weights[tenant],
            priority=chance.choice([0, 0, 0, 1]),
            size=chance.choice([20, 50, 200]),
            backlog=chance.choice([0, 30, 400, 1500]),
            arrivals=chance.choice([0, 0.5]) * (seed % 2),
            oldest=index,
        )
        for index, tenant in enumerate(chance.choices("abc", k=7))
    ]
    forecast = Forecast(flows, RATE)
    for (flow, ahead), (position, wait) in chance.sample(list(serve(flows).items()), 200):
        said_position, eta = forecast.place(flow, ahead)
        assert said_position == pytest.approx(position, rel=0.04, abs=25)
        assert eta == pytest.approx(wait, rel=0.04, abs=1.5)


def test_positions_in_a_flow_only_grow_and_end_at_the_size_of_the_queue():
    mine = FlowLoad(tenant="a", size=300, backlog=3000)
    forecast = Forecast([mine, FlowLoad(tenant="b", weight=2, size=70, backlog=5000)], RATE)
    positions, etas = zip(*(forecast.place(mine, n) for n in range(3000)), strict=True)
    assert list(positions) == sorted(set(positions))
    assert list(etas) == sorted(etas)
    assert (positions[0], positions[-1]) == (1, 8000)


def test_a_newcomer_stands_at_the_front_of_another_tenants_million():
    mine = FlowLoad(tenant="a", size=5000, backlog=1, oldest=2)
    position, eta = Forecast([mine, FlowLoad(tenant="b", size=20, backlog=10**6)], RATE).place(
        mine, 0
    )
    assert position == 2
    assert eta < 0.1


def test_a_thousand_tenants_with_one_request_each_go_oldest_first():
    flows = [FlowLoad(tenant=str(n), backlog=1, oldest=n) for n in range(1000)]
    forecast = Forecast(flows, None)
    assert [forecast.place(flow, 0) for flow in flows] == [(n + 1, None) for n in range(1000)]


@pytest.mark.parametrize(("arrivals", "eta"), [(0, 1.05), (5, 2.1), (10, None), (50, None)])
def test_higher_priorities_stretch_the_wait_until_there_is_no_end_in_sight(arrivals, eta):
    mine = FlowLoad(tenant="a", size=100, backlog=9)
    urgent = FlowLoad(tenant="b", priority=1, size=100, backlog=7, arrivals=arrivals)
    assert Forecast([mine, urgent], RATE).place(mine, 3) == (11, pytest.approx(eta))


@pytest.mark.parametrize(("ahead", "position"), [(5, 5500), (9, 9500), (10, 10_001), (999, 10_990)])
def test_a_position_is_found_on_either_side_of_where_a_crowd_runs_out(ahead, position):
    mine = FlowLoad(tenant="mine", backlog=1000)
    crowd = [FlowLoad(tenant=str(n), backlog=10) for n in range(999)]
    said = Forecast([mine, *crowd], RATE).place(mine, ahead)
    assert said == pytest.approx((position, position / RATE), rel=0.01)
