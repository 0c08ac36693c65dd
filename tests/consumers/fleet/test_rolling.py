from hypothesis import given, settings
from hypothesis import strategies as st

from queue_service.consumers.fleet.rollout import Roster, Target
from queue_service.consumers.fleet.state import count
from tests.support.fake_nodes import member, pool

OLD, NEW = pool(revision="old"), pool(revision="new")


def step(roster, now=0):
    """One round, with its moves made."""
    [target] = roster.targets
    target.record.observe(target.members, target.desired, now)
    moves = roster.moves()
    for members, version in ((target.members, NEW), (roster.outdated, OLD)):
        members[:] = [each for each in members if each not in moves.retire]
        members += [member(version, "starting") for each in moves.start if each is version]
    return moves


def rolling(desired, old=None):
    outdated = [member(OLD) for _ in range(desired if old is None else old)]
    return Roster([Target(NEW, desired=desired)], outdated)


def test_a_scale_down_takes_the_unready_and_then_the_idlest():
    busy, idle, starting = (
        member(NEW, in_flight=9),
        member(NEW, in_flight=1),
        member(NEW, "starting"),
    )
    roster = Roster([Target(NEW, desired=1, members=[idle, starting, busy])])
    assert step(roster).retire == [idle, starting]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 24), st.randoms(use_true_random=False))
def test_a_rollout_never_has_fewer_ready_nor_a_quarter_more_than_desired(desired, random):
    roster = rolling(desired)
    [target] = roster.targets
    assert step(roster).start == [NEW]
    for _ in range(desired):
        random.choice([m for m in target.members if m.state == "starting"]).state = "ready"
        step(roster)
        everyone = target.members + roster.outdated
        assert count(everyone, "ready") == desired
        assert len(everyone) <= desired + (desired + 3) // 4
    assert (roster.outdated, target.fallback, target.ready) == ([], None, desired)


def test_while_the_new_version_is_broken_the_old_one_scales_and_one_trial_is_made_at_a_time():
    roster = rolling(2)
    [target] = roster.targets
    step(roster)
    [trial] = target.members
    trial.crash("No memory.")
    assert step(roster).retire == [trial]
    assert (roster.rollout_error, roster.replaceable(target)) == ("No memory.", 0)

    target.desired = 5
    assert step(roster, now=1).start == [OLD] * 3
    assert step(roster, now=2).start == []
    assert step(roster, now=11).start == [NEW]
    assert step(roster, now=12).start == []

    target.members[0].state, target.members[0].ready_at = "ready", 13
    step(roster, now=13)
    assert (roster.rollout_error, len(roster.outdated)) == (None, 4)


def test_an_old_version_that_no_longer_starts_is_not_started_for_ever():
    roster = rolling(1)
    step(roster)
    for each in (*roster.targets[0].members, *roster.outdated):
        each.crash("Gone.")
    assert [step(roster, now).start for now in (0, 1, 11)] == [[], [], [NEW]]


def test_a_model_that_the_settings_have_lost_keeps_no_replica():
    roster = Roster(outdated=[member(OLD), member(OLD, "starting")])
    assert set(roster.moves().retire) == set(roster.outdated)


def test_a_large_pool_asks_for_its_nodes_in_parts():
    target = Target(NEW, desired=500, members=[member(NEW, "waiting") for _ in range(60)])
    assert len(Roster([target]).moves().start) == 4


def test_a_replica_gives_up_when_its_process_dies_three_times_in_a_row_while_it_starts():
    replica = member(NEW, "starting")
    for pid, is_starting in enumerate([True, True, True, False, True, True, True]):
        replica.note_process(pid, is_starting=is_starting)
        replica.note_process(pid, is_starting=is_starting)
    assert not replica.gives_up
    replica.note_process(9, is_starting=True)
    assert (replica.gives_up, replica.state) == (True, "failed")
