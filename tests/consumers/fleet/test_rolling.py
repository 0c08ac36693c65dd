from hypothesis import given, settings
from hypothesis import strategies as st

from queue_service.consumers.fleet.rollout import PoolTarget, Rollout
from queue_service.consumers.fleet.state import count
from tests.support.fake_nodes import member, pool

OLD, NEW = pool(revision="old"), pool(revision="new")


def step(rollout, now=0):
    """One round, with its moves made."""
    [target] = rollout.targets
    target.history.observe(target.members, target.desired, now)
    moves = rollout.moves()
    for members, version in ((target.members, NEW), (rollout.outdated, OLD)):
        members[:] = [each for each in members if each not in moves.retire]
        members += [member(version, "starting") for each in moves.start if each is version]
    return moves


def rolling(desired, old=None):
    outdated = [member(OLD) for _ in range(desired if old is None else old)]
    return Rollout([PoolTarget(NEW, desired=desired)], outdated)


def test_a_scale_down_takes_the_unready_and_then_the_idlest():
    busy, idle, starting = (
        member(NEW, in_flight=9),
        member(NEW, in_flight=1),
        member(NEW, "starting"),
    )
    rollout = Rollout([PoolTarget(NEW, desired=1, members=[idle, starting, busy])])
    assert step(rollout).retire == [idle, starting]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 24), st.randoms(use_true_random=False))
def test_a_rollout_never_has_fewer_ready_nor_a_quarter_more_than_desired(desired, random):
    rollout = rolling(desired)
    [target] = rollout.targets
    assert step(rollout).start == [NEW]
    for _ in range(desired):
        random.choice([m for m in target.members if m.state == "starting"]).state = "ready"
        step(rollout)
        everyone = target.members + rollout.outdated
        assert count(everyone, "ready") == desired
        assert len(everyone) <= desired + (desired + 3) // 4
    assert (rollout.outdated, target.fallback, target.ready) == ([], None, desired)


def test_while_the_new_version_is_broken_the_old_one_scales_and_one_trial_is_made_at_a_time():
    rollout = rolling(2)
    [target] = rollout.targets
    step(rollout)
    [trial] = target.members
    trial.crash("No memory.")
    assert step(rollout).retire == [trial]
    assert (rollout.rollout_error, rollout.replaceable(target)) == ("No memory.", 0)

    target.desired = 5
    assert step(rollout, now=1).start == [OLD] * 3
    assert step(rollout, now=2).start == []
    assert step(rollout, now=11).start == [NEW]
    assert step(rollout, now=12).start == []

    target.members[0].state, target.members[0].ready_at = "ready", 13
    step(rollout, now=13)
    assert (rollout.rollout_error, len(rollout.outdated)) == (None, 4)


def test_an_old_version_that_no_longer_starts_is_not_started_for_ever():
    rollout = rolling(1)
    step(rollout)
    for each in (*rollout.targets[0].members, *rollout.outdated):
        each.crash("Gone.")
    assert [step(rollout, now).start for now in (0, 1, 11)] == [[], [], [NEW]]


def test_a_model_that_the_settings_have_lost_keeps_no_replica():
    rollout = Rollout(outdated=[member(OLD), member(OLD, "starting")])
    assert set(rollout.moves().retire) == set(rollout.outdated)


def test_a_large_pool_asks_for_its_nodes_in_parts():
    target = PoolTarget(NEW, desired=500, members=[member(NEW, "waiting") for _ in range(60)])
    assert len(Rollout([target]).moves().start) == 4


def test_a_replica_gives_up_when_its_process_dies_three_times_in_a_row_while_it_starts():
    replica = member(NEW, "starting")
    for pid, is_starting in enumerate([True, True, True, False, True, True, True]):
        replica.note_process(pid, is_starting=is_starting)
        replica.note_process(pid, is_starting=is_starting)
    assert not replica.gives_up
    replica.note_process(9, is_starting=True)
    assert (replica.gives_up, replica.state) == (True, "failed")
