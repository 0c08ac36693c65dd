from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from queue_service.consumers.fleet.preemption_policy import ClusterSnapshot, WaitingPool, make_room
from queue_service.settings.accelerators import Accelerator
from tests.support.fake_nodes import gpus, member, pool

POOLS = {name: pool(name) for name in "abcd"}


def on(node, model, count=1, **facts):
    return member(
        POOLS[model], holds={node: {"GPU": count}}, **{"placed_at": 0, "ready_at": 5} | facts
    )


def victims(members, nodes, *, model="b", shape=(), idle=(), least=(), now=10, **changes):
    asked = {"waiting": 8, "has_work": True, "is_overdue": True} | changes
    waiter = WaitingPool(model=model, accelerator=Accelerator(type="L4", **dict(shape)), **asked)
    snapshot = ClusterSnapshot(
        members=members, nodes=nodes, idle=idle, least=dict(least), turn=None, now=now
    )
    return make_room(waiter, snapshot)[0]


def test_two_busy_models_end_with_equal_shares_and_the_idlest_replicas_go():
    members = [on("x", "a", in_flight=n) for n in (3, 1, 4, 2)]
    assert [each.in_flight for each in victims(members, [gpus("x", 4)])] == [1, 2]


def test_nobody_yields_while_a_node_may_still_come_but_a_spare_idle_replica():
    members, nodes = [on("x", "a"), on("x", "a")], [gpus("x", 2)]
    assert victims(members, nodes, is_overdue=False) == []
    assert len(victims(members, nodes, is_overdue=False, idle={"a"}, least={"a": 1})) == 1


@pytest.mark.parametrize(("now", "yields"), [(54, False), (55, True)])
def test_a_last_replica_goes_after_a_turn_of_ten_times_its_loading(now, yields):
    assert bool(victims([on("x", "a")], [gpus("x", 1)], now=now)) == yields


def test_a_minimum_gives_way_only_to_a_model_with_work_and_no_replica():
    nodes, rules = [gpus("x", 2)], {"idle": {"a"}, "least": {"a": 2}}
    assert len(victims([on("x", "a"), on("x", "a")], nodes, **rules)) == 1
    assert victims([on("x", "a"), on("x", "a")], nodes, has_work=False, **rules) == []
    assert victims([on("x", "a"), on("x", "b")], nodes, idle={"a"}, least={"a": 1}) == []


def test_only_replicas_whose_removal_makes_room_are_preempted():
    nodes = [gpus("x", 2), gpus("y", 2), gpus("other", 4, kind="H100")]
    members = [on("x", "a"), on("x", "c"), on("y", "a"), on("y", "a"), on("other", "a", 4)]
    assert victims(members, nodes, shape={"count": 2}) == members[2:4]
    assert victims(members, nodes, shape={"count": 4, "hosts": 2}) == []


def test_a_rollout_displaces_no_more_of_its_own_than_it_may():
    members = [on("x", "b") for _ in range(4)]
    assert len(victims(members, [gpus("x", 4)], outdated=members, replaceable=1)) == 1
    assert victims(members, [gpus("x", 4)]) == []


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.sampled_from("abcd"), min_size=4, max_size=24))
def test_preemptions_among_busy_models_converge_at_fair_shares(owners):
    nodes = [gpus(str(n), 1) for n in range(len(owners))]
    members = [on(str(n), owner) for n, owner in enumerate(owners)]
    for _ in range(len(owners)):
        for model in POOLS:
            for victim in victims(members, nodes, model=model):
                members[members.index(victim)] = on(*victim.holds, model)
    assert not any(victims(members, nodes, model=model) for model in POOLS)
    shares = Counter(each.model for each in members)
    assert len(shares) == 4
    assert max(shares.values()) - min(shares.values()) <= 1
