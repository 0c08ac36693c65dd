"""Scaling, rollouts and preemption together, over a long simulated time."""

from tests.support.fake_nodes import gpus
from tests.support.fleet_model import World
from tests.support.service import simulated


def model(name, revision="old", *, least=0, most=1, loading=4, **accelerator):
    return simulated(name, start_seconds=loading) | {
        "revision": revision,
        "accelerator": {"type": "L4"} | accelerator,
        "replicas": {"min": least, "max": most, "target_in_flight": 1},
    }


def node(count, kind="L4"):
    return gpus(kind, count, free=count, kind=kind)


def test_a_large_replica_gets_its_turn_among_small_ones_whose_turns_never_end_together():
    small = [model(name, loading=30) for name in "abc"]
    world = World([node(2)], *small, model("large", count=2))
    world.run(100, a=9)
    world.run(300, a=9, b=9, c=9)
    assert world.run(1500, a=9, b=9, c=9, large=9).keys() == {"a", "b", "c", "large"}


def test_a_replica_that_an_earlier_workers_left_waiting_takes_no_room_made_for_another():
    models = [model("a"), model("idle", least=1), model("b")]
    world = World([node(1)], models[0])
    world.run(60, a=9)
    world.restart(*models[:2])
    world.run(10, a=9)
    world.restart(*models)
    assert world.run(40, a=9, b=9).keys() == {"a", "b"}


def test_a_pool_is_not_told_to_add_nodes_while_room_is_being_made_for_it():
    world = World([node(1)], model("a"), model("b"))
    world.run(20, a=9)
    reasons = []
    while not any(member.state == "draining" for member in world.members):
        world.run(2, a=9, b=9)
        reasons.append(world.plans["b"].pools[0].blocked_reason)
    assert "held by replicas of a" in reasons[-2]
    assert reasons[-1] is None


def test_an_overflow_rolls_although_the_pool_before_it_never_gets_a_node():
    def pools(revision):
        return model("a", revision, most=2, type="H100"), model("a", revision, most=2)

    world = World([node(4)], *pools("old"))
    world.run(60, a=9)
    assert world.ready() == [("a", "old", "L4")] * 2
    world.restart(*pools("new"))
    assert world.run(120, a=9) == {"a": 120}
    assert world.ready() == [("a", "new", "L4")] * 2


def test_a_full_cluster_rolls_a_quarter_at_a_time_however_many_replicas_are_wanted():
    world = World([node(8)], model("a", most=100))
    world.run(60, a=900)
    world.restart(model("a", "new", most=100))
    for _ in range(60):
        world.run(2, a=900)
        assert len(world.ready()) >= 6
    assert world.ready() == [("a", "new", "L4")] * 8


def test_a_failed_start_after_a_rollout_does_not_bring_the_old_version_back():
    world = World([node(2)], model("a", most=4))
    world.run(60, a=9)
    world.restart(model("a", "new", most=4))
    world.run(120, a=9)
    world.broken, world.members[0].state = {"new"}, "starting"
    world.run(120, a=9)
    assert (world.ready(), world.plans["a"].rollout_error) == ([("a", "new", "L4")], None)


def test_each_pool_of_a_broken_version_gets_its_own_old_one_back():
    def pools(revision):
        return [model("a", revision, least=1, type=kind) for kind in ("H100", "L4")]

    world = World([node(1, "H100"), node(1)], *pools("old"))
    world.run(20)
    world.broken = {"new"}
    world.restart(*pools("new"))
    world.run(200)
    assert world.ready() == [("a", "old", "H100"), ("a", "old", "L4")]


def test_a_model_whose_new_version_is_broken_goes_on_taking_turns_with_its_old_one():
    world = World([node(1)], model("a"), model("b"))
    world.run(20, a=9)
    world.broken = {"new"}
    world.restart(model("a", "new"), model("b"))
    world.run(200, a=9)
    served = world.run(600, a=9, b=9)
    assert min(served["a"], served["b"]) > 200


def test_a_start_that_waited_out_a_shortage_is_timed_by_its_loading():
    world = World([], model("a", loading=400))
    world.run(3600, a=1)
    world.nodes = [node(1)]
    world.run(420, a=1)
    assert 390 <= world.run(1000)["a"] <= 420
