import pytest

from queue_service.api.monitoring.diagnosis import ModelState, diagnose
from queue_service.api.monitoring.rates import Throughput, steady_arrivals, throughput_of
from queue_service.api.monitoring.schemas import FleetPool, FleetReplica
from queue_service.ledger.stats.history import HistoryPoint
from queue_service.ledger.stats.queue_stats import FlowCounts, FlowStats, QueueStats

LOSING, GAINING = Throughput(arriving=30, ending=10), Throughput(arriving=5, ending=10)


def pool(**changes):
    plain = {"accelerator": None, "min": 0, "max": 1, "desired": 1, "blocked_reason": None}
    return FleetPool.model_construct(**plain | changes)


def replica(state="ready", error=None):
    return FleetReplica.model_construct(name="chat-0", state=state, error=error, pool=0)


def case(**changes):
    counts = {"queued": 100, "running": 0, "paused": 0, "retrying": 0, "oldest_wait": 1}
    fleet = {"pools": [pool()], "replicas": [], "pauses": [], "workers_up": True}
    return ModelState(**{"name": "chat", "throughput": Throughput()} | counts | fleet | changes)


def served(**changes):
    return case(**{"replicas": [replica()], "running": 8} | changes)


SHORT = pool(accelerator="1 x L4", max=4, desired=2, blocked_reason="No node has an L4.")


@pytest.mark.parametrize(
    ("given", "condition", "words"),
    [
        (case(queued=0, pools=[pool(desired=0)], workers_up=False), "idle", "Nothing is queued"),
        (case(queued=0, pools=[]), "idle", "Nothing is queued"),
        (served(queued=0, running=0), "idle", "Nothing waits"),
        (served(queued=0, throughput=LOSING), "working", "Nothing waits"),
        (served(paused=100), "working", "Only paused requests"),
        (served(throughput=GAINING), "working", "gone in about 22 s"),
        (
            served(throughput=Throughput(0, 10)),
            "working",
            "If no more arrive, the backlog will be gone",
        ),
        (served(throughput=Throughput(10.1, 10)), "working", "holds steady"),
        (served(throughput=GAINING, retrying=20), "working", "shrinks"),
        (served(oldest_wait=900), "working", "running requests"),
        (served(running=0), "working", "running requests"),
        (served(throughput=LOSING), "overloaded", "30 requests a second keep arriving, and 10 end"),
        (served(throughput=LOSING, pools=[pool(max=4)]), "scaling_up", "may grow to 4"),
        (served(pools=[pool(max=4, desired=3)]), "scaling_up", "1 of 3"),
    ],
)
def test_a_model_that_nothing_holds_back_is_not_blocked(given, condition, words):
    found = diagnose(given)
    assert (found.condition, found.blocked_reason) == (condition, None)
    assert words in found.explanation


@pytest.mark.parametrize(
    ("given", "condition", "words"),
    [
        (case(paused=100), "paused", "spent their budgets"),
        (case(pools=[]), "no_model", "no such model"),
        (case(pools=[pool(max=0, desired=0)]), "no_replicas", "replicas.max"),
        (case(workers_up=False), "no_workers", "queue-service workers"),
        (case(pools=[SHORT], replicas=[replica("waiting")]), "no_accelerator", "L4"),
        (case(pools=[SHORT], replicas=[replica("failed", "Gated.")]), "start_failed", "Gated."),
        (
            case(pools=[pool(accelerator="1 x L4", blocked_reason="It died.")]),
            "start_failed",
            "died",
        ),
        (case(replicas=[replica("starting")], workers_up=False), "starting", "chat-0"),
        (case(replicas=[replica("starting", "It stalled.")]), "starting", "It stalled."),
        (case(pools=[pool(accelerator="1 x L4")]), "starting", "1 x L4"),
        (served(pools=[SHORT], replicas=[replica(), replica("waiting")]), "no_accelerator", "L4"),
        (served(retrying=90), "retrying", "90 waiting"),
        (served(running=0, oldest_wait=60), "stalled", "take no work"),
        (
            served(throughput=LOSING, pools=[pool(max=4)], workers_up=False),
            "no_workers",
            "workers`",
        ),
    ],
)
def test_a_blocked_model_says_by_what(given, condition, words):
    found = diagnose(given)
    assert found.condition == condition
    assert words in found.blocked_reason
    assert words in found.explanation


def test_an_old_version_that_serves_for_a_broken_one_is_working():
    found = diagnose(served(pools=[pool(blocked_reason="Gated.")], throughput=GAINING))
    assert (found.condition, found.blocked_reason) == ("working", "Gated.")


def test_a_burst_is_no_overload_and_the_calm_before_it_does_not_stretch_the_eta():
    burst, draining = HistoryPoint(9000, 8, 1, 2000, 10), HistoryPoint(9000, 8, 1, 0, 10)
    throughput = throughput_of([HistoryPoint()] * 9 + [burst, draining, draining])
    assert not throughput.is_falling_behind
    assert throughput.seconds_to_clear(9000) == 900
    steady = throughput_of([burst] * 12)
    assert steady.is_falling_behind
    assert steady.seconds_to_clear(9000) is None


@pytest.mark.parametrize("calm", [0, 9])
def test_an_overload_shows_from_its_third_sample(calm):
    rising = HistoryPoint(100, 8, 1, 20, 10)
    assert not throughput_of([HistoryPoint()] * calm + [rising] * 2).is_falling_behind
    assert throughput_of([HistoryPoint()] * calm + [rising] * 3) == Throughput(20, 10)


def test_a_pause_or_a_cold_start_does_not_lower_the_replicas_speed():
    assert throughput_of(
        [HistoryPoint(queued=900)] * 10 + [HistoryPoint(900, 8, 1, 0, 10)] * 2
    ) == Throughput(0, 10)


@pytest.mark.parametrize(
    ("queued", "arriving"),
    [
        ([0] * 40 + [10_000, 30_000, 50_000, 49_900], 3),
        ([0] * 12 + [*range(980, 1016)][::-1], 3),
        ([0] * 12 + [990, 750] * 6 + [995, 750] * 6 + [1000, 750] * 6, 3),
        (range(0, 4800, 100), 23),
        (range(1_000_000, 1_004_800, 100), 23),
    ],
    ids=["one big job", "draining", "the window of a map", "growing", "growing for hours"],
)
def test_arrays_keep_arriving_only_if_the_backlog_grows_for_minutes(queued, arriving):
    counts = {"admitted": 9, "unfinished": 9, "served": 0, "tokens": 0, "running": 0, "replicas": 1}
    own = {"tenant": "t", "priority": 0}
    arrays = FlowCounts(
        id=1, name="a", model="chat", in_array=True, has_ready=True, **own, **counts
    )
    flows = {"a": FlowStats(arrivals=20, **own), "singles": FlowStats(arrivals=3, **own)}
    steps = [HistoryPoint(queued=n) for n in queued]
    assert steady_arrivals([arrays], QueueStats(flows=flows), steps) == arriving
