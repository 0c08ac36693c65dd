import random
from itertools import pairwise

import pytest

from benchmarks.day import Fixed, Scaled, simulate
from benchmarks.day_load import day_of_load
from queue_service.consumers.fleet.scaling.pools import PoolStatus
from queue_service.consumers.fleet.scaling.scaler import Scaler
from queue_service.ledger.stats.demand import Deadline, Demand
from tests.support.scaler_rig import Rig, pool


def any_pool(chance):
    least = chance.choice([0, 0, 1, 3])
    most = least + chance.choice([0, 1, 5, 100])
    return pool(
        min=least,
        max=most,
        initial=chance.choice([None, chance.randint(0, most)]),
        up_delay=chance.choice([0, 5, 60]),
        down_delay=chance.choice([None, 0, 40]),
        clear_within=chance.choice([None, 0.001, 600]),
        target_in_flight=chance.choice([None, None, 0.5, 24]),
    )


def any_demand(chance):
    def amount():
        return chance.choice([0, 0, 1, chance.randrange(10 ** chance.randint(1, 8))])

    queued, unadmitted, size = amount(), amount(), 1 + amount()
    return Demand(
        queued=queued,
        running=amount(),
        retrying=amount(),
        unadmitted=unadmitted,
        tokens=(queued + unadmitted) * size,
        arrivals=amount(),
        speed=chance.choice([None, 10 ** chance.uniform(-3, 6)]),
        size=size,
        deadlines=tuple(Deadline(1e-6 + amount(), amount()) for _ in range(chance.randrange(3))),
        admitted=amount(),
    )


def any_standing(chance, existing):
    return PoolStatus(existing, chance.randint(0, existing), is_stuck=chance.random() < 0.2)


@pytest.mark.parametrize("seed", range(4))
def test_whatever_happens_counts_are_in_bounds_work_has_a_replica_and_idle_ones_go(seed):
    chance = random.Random(seed)
    for _ in range(50):
        pools = [any_pool(chance) for _ in range(chance.randint(1, 3))]
        rules = [each.replicas for each in pools]
        scaler, now, counts = Scaler(pools), 0, [chance.choice([0, 0, 7]) for _ in pools]
        for _ in range(60):
            now += chance.choice([0, 0.5, 30])
            demand, statuses = any_demand(chance), [any_standing(chance, n) for n in counts]
            decisions = scaler.decide({"chat": demand}, statuses, now)
            counts = [decision.count for decision in decisions]
            assert all(r.min <= n <= r.max for r, n in zip(rules, counts, strict=True))
            assert all(d.reason.endswith(".") and ". " not in d.reason for d in decisions)
            able = [n for n, s in enumerate(statuses) if rules[n].max and not s.is_stuck]
            if demand.has_work and able:
                assert any(counts[n] for n, s in enumerate(statuses) if s.ready or not s.is_stuck)
        for later in (1, 1000, 2000):
            statuses = [PoolStatus(n, n, is_stuck=False) for n in counts]
            counts = [decision.count for decision in scaler.decide({}, statuses, now + later)]
        assert counts == [rule.min for rule in rules]


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.long
def test_pools_of_unlike_speed_settle_under_a_steady_load_and_keep_up(seed):
    chance = random.Random(seed)
    rates = [chance.choice([2, 5, 10, 20, 40]) for _ in range(chance.randint(2, 3))]
    sizes = [chance.randint(1, 6) for _ in rates]
    capacity = sum(rate * size for rate, size in zip(rates, sizes, strict=True))
    arrivals = max(int(capacity * chance.uniform(0.1, 0.8)), 1)
    rig = Rig(*(pool(max=size) for size in sizes), rates=rates, start=chance.choice([4, 40]))
    rig.run(1200, arrivals)
    assert len(set(rig.run(600, arrivals))) == 1
    assert rig.unfinished <= arrivals


@pytest.mark.parametrize("seed", range(4))
def test_a_noisy_load_never_takes_a_replica_away_within_the_delay_after_a_rise(seed):
    chance = random.Random(seed)
    rig = Rig(pool(max=30, down_delay=60))
    for _ in range(100):
        rig.run(chance.randint(1, 20), arrivals=chance.choice([0, 0, 20, 150]))
    steps = list(enumerate(pairwise(rig.history)))
    rises = [now for now, (before, after) in steps if after > before]
    falls = [now for now, (before, after) in steps if after < before]
    assert falls
    assert not any(0 < fall - rise < 60 for rise in rises for fall in falls)


@pytest.mark.long
def test_on_a_bursty_day_it_misses_far_fewer_deadlines_than_a_fixed_fleet_that_costs_more():
    load = day_of_load(seed=0, step=10)
    scaled = simulate(load, Scaled({"min": 0, "max": 16}, seed=0), step=10)
    fixed = simulate(load, Fixed(3), step=10)
    assert scaled.hours < fixed.hours
    assert scaled.missed_share < 0.001 < 0.01 < fixed.missed_share
