import pytest
from pydantic import ValidationError

from queue_service.consumers.fleet.scaling.pools import PoolStatus
from queue_service.consumers.fleet.scaling.scaler import Scaler
from queue_service.ledger.stats.demand import Demand
from tests.support.scaler_rig import SLOTS, Rig, pool

NONE = PoolStatus(0, 0, is_stuck=False)


def ready(count):
    return PoolStatus(count, count, is_stuck=False)


def count_of(scaler, demand, status, now):
    return scaler.decide({"chat": demand}, [status], now)[0].count


def test_a_backlog_takes_the_defaults_from_zero_to_the_max_and_back():
    rig = Rig(pool())
    assert set(rig.run(10)) == {(0,)}
    assert rig.run(1, arrivals=3000) == [(1,)]
    rig.run(15)
    assert rig.counts == (4,)
    assert rig.decisions[0].reason.startswith("At its `max` of 4, and the model needs ")
    while rig.unfinished > 4 * SLOTS:
        assert rig.run(1) == [(4,)]
    rig.run(35)
    assert (rig.counts, rig.decisions[0].reason) == ((0,), "Nothing is queued or running.")


def test_a_new_alias_does_not_start_the_initial_replicas_again():
    model = pool(initial=2, down_delay=1)
    scaler = Scaler([model])
    assert count_of(scaler, Demand(), NONE, 0) == 2
    assert [count_of(scaler, Demand(), ready(2), now) for now in (1, 9)][-1] == 0
    scaler.apply([model.model_copy(update={"aliases": ["gpt-4o-mini"]})])
    assert count_of(scaler, Demand(), NONE, 10) == 0


def test_a_backlog_that_would_be_gone_before_a_new_replica_is_ready_starts_none():
    rig = Rig(pool(), start=300)
    rig.run(1, arrivals=2500)
    assert max(rig.run(1000)) == (1,)
    assert (rig.unfinished, rig.counts) == (0, (0,))


def test_the_idle_time_follows_the_time_that_a_start_took():
    rig = Rig(pool(), start=200)
    rig.run(1, arrivals=10)
    assert rig.run(500).count((1,)) == pytest.approx(400, abs=3)


def test_steady_arrivals_get_enough_replicas_and_then_no_change():
    rig = Rig(pool(max=20))
    rig.run(300, arrivals=55)
    assert set(rig.run(600, arrivals=55)) == {(7,)}
    assert rig.decisions[0].reason == "Requests arrive at 55/s, and end at 10/s a replica."
    rig.run(100, arrivals=12)
    assert (rig.counts, rig.unfinished) == ((2,), 0)


@pytest.mark.parametrize("start", [4, 200])
def test_a_deadline_overrides_a_slow_pace_and_is_met_with_little_to_spare(start):
    rig = Rig(pool(max=50, clear_within="12h"), start=start)
    rig.run(1, arrivals=50_000)
    assert max(rig.run(300)) == (1,)
    rig.due = rig.now + 1000
    rig.run(10)
    assert rig.decisions[0].reason.startswith("A deadline comes in 16 min, with about 4")
    assert max(rig.run(990)) <= (8,)
    assert rig.unfinished == 0


def test_a_backlog_is_cleared_within_the_stated_time_and_not_much_sooner():
    rig = Rig(pool(max=50, clear_within="10m"))
    rig.run(1, arrivals=30_000)
    rig.run(400)
    assert rig.unfinished
    rig.run(220)
    assert not rig.unfinished


def test_no_more_replicas_start_than_there_are_requests_to_fill():
    rig = Rig(pool(max=50, clear_within=1), rates=[0.05])
    rig.run(1, arrivals=3 * SLOTS)
    assert max(rig.run(200)) == (3,)


def test_requests_too_slow_to_give_a_speed_still_bring_more_replicas():
    rig = Rig(pool(), rates=[0.001])
    rig.run(1, arrivals=200)
    assert rig.run(20)[-1] == (4,)


def test_replicas_that_are_full_of_long_requests_are_kept_until_those_end():
    rig = Rig(pool(), rates=[0.02])
    rig.run(1, arrivals=100)
    rig.run(60)
    while rig.unfinished > 3 * SLOTS:
        assert rig.run(1) == [(4,)]


def test_the_target_in_flight_counts_only_until_there_is_a_speed():
    scaler = Scaler([pool(target_in_flight=24, up_delay=0, down_delay=0)])
    assert count_of(scaler, Demand(queued=50, tokens=50), NONE, 0) == 3
    assert count_of(scaler, Demand(queued=50, tokens=50, speed=100), ready(3), 1) == 1


def test_a_need_shorter_than_the_delay_changes_nothing():
    scaler = Scaler([pool(min=1, target_in_flight=1, up_delay=10, down_delay=20)])
    loads = [1] * 5 + [4] * 10 + [1] * 5 + [3] * 11 + [1] * 20 + [3] + [1] * 21
    counts = [count_of(scaler, Demand(running=n), ready(1), now) for now, n in enumerate(loads)]
    assert counts == [1] * 30 + [3] * 42 + [1]


def test_requests_that_come_and_go_between_readings_keep_a_replica():
    scaler = Scaler([pool(down_delay=10)])
    assert {count_of(scaler, Demand(admitted=now // 5), ready(1), now) for now in range(99)} == {1}


def test_a_new_scaler_keeps_what_it_finds_for_one_delay():
    scaler = Scaler([pool(initial=1, down_delay=60)])
    assert [count_of(scaler, Demand(), ready(3), now) for now in (1000, 1059, 1060)] == [3, 3, 0]


def test_a_new_scaler_keeps_the_replicas_that_clear_a_backlog():
    rig = Rig(pool(max=20, clear_within="10m"))
    rig.run(1, arrivals=30_000)
    rig.run(300)
    before, rig.scaler = rig.counts, Scaler(rig.pools)
    assert set(rig.run(150)) == {before}


def test_the_initial_replicas_get_to_start_and_then_one_delay():
    rig = Rig(pool(initial=2, down_delay=10), start=100)
    assert set(rig.run(109)) == {(2,)}
    assert rig.run(3)[-1] == (0,)


def test_without_a_speed_a_light_load_sheds_replicas_one_at_a_time():
    rig = Rig(pool(initial=4, down_delay=10))
    assert sorted(set(rig.run(100, arrivals=3))) == [(1,), (4,)]
    scaler, count = Scaler([pool(down_delay=10)]), 4
    counts = [count := count_of(scaler, Demand(running=9), ready(count), now) for now in range(50)]
    assert list(dict.fromkeys(counts)) == [4, 3, 2, 1]


def test_models_scale_apart_and_decisions_keep_the_order_of_the_settings():
    scaler = Scaler([pool("a", max=0), pool("b"), pool("a")])
    decisions = scaler.decide({"a": Demand(retrying=1)}, [NONE] * 3, 0)
    assert [decision.count for decision in decisions] == [0, 0, 1]


def test_a_later_pool_takes_only_the_overflow_and_goes_first():
    rig = Rig(pool(), pool())
    rig.run(200, arrivals=25)
    assert rig.counts == (3, 0)
    rig.run(300, arrivals=50)
    assert rig.counts == (4, 2)
    assert rig.decisions[1].reason.startswith("An earlier pool is at its `max`, and the model")
    rig.run(100, arrivals=25)
    assert rig.counts == (3, 0)


def test_the_min_of_a_later_pool_is_used_before_an_earlier_pool_grows():
    rig = Rig(pool(), pool(min=2))
    assert set(rig.run(100, arrivals=5)) == {(0, 2)}
    rig.run(300, arrivals=30)
    assert rig.counts == (2, 2)


def test_a_stuck_pool_is_covered_until_its_own_replicas_are_ready():
    rig = Rig(pool(), pool(down_delay=0), start=40)
    rig.limits[0] = 0
    assert rig.run(2, arrivals=25)[-1] == (1, 1)
    rig.run(900, arrivals=25)
    assert rig.counts == (3, 3)
    assert "can't get more replicas" in rig.decisions[1].reason
    rig.limits[0] = None
    assert set(rig.run(39, arrivals=25)) == {(3, 3)}
    assert rig.decisions[1].reason == "Kept until the replicas of another pool are ready."
    assert (rig.run(2, arrivals=25)[-1], rig.unfinished) == ((3, 0), 0)


@pytest.mark.parametrize(
    ("replicas", "error"),
    [({"initial": 5}, r"initial \(5\) is above max"), ({"clear_within": 0}, "greater than 0")],
)
def test_impossible_settings_are_refused(replicas, error):
    with pytest.raises(ValidationError, match=error):
        pool(**replicas)
