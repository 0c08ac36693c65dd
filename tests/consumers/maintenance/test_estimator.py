from dataclasses import replace

import pytest

from queue_service.consumers.maintenance.estimator import ModelEstimator
from queue_service.ledger.stats.queue_stats import FlowCounts, QueueStats

BLANK = FlowCounts(
    id=1,
    name="flow",
    model="chat",
    tenant="a",
    priority=0,
    has_ready=True,
    admitted=0,
    unfinished=100_000,
    served=0,
    tokens=0,
    running=0,
    replicas=1,
)


class Queue:
    """One flow of requests of 100 tokens, which is read each second."""

    def __init__(self, stats=None, **changes):
        self.now, self.tally = 0, replace(BLANK, **changes)
        self.estimator = ModelEstimator(stats or QueueStats(), [self.tally], self.now)

    def go(self, seconds, *, served=0, admitted=0, **changes):
        for _ in range(seconds):
            self.now, last = self.now + 1, self.tally
            counts = {"admitted": last.admitted + admitted, "served": last.served + served}
            self.tally = replace(last, tokens=100 * counts["served"], **counts, **changes)
            self.estimator.read([self.tally], self.now)

    @property
    def speed(self):
        return self.estimator.stats.speed.value if self.estimator.stats.has_speed else None

    @property
    def arrivals(self):
        return self.estimator.stats.flows["flow"].arrivals


def test_the_speed_is_that_of_one_replica_with_a_backlog():
    queue = Queue(running=8)
    queue.go(20, served=50)
    queue.go(100, served=1, has_ready=False, running=1)
    queue.go(100, has_ready=True, is_paused=True, running=0)
    queue.go(100, is_paused=False, replicas=0)
    assert queue.speed == pytest.approx(5000)
    queue.go(5, served=200, replicas=4, running=32)
    assert queue.speed == pytest.approx(5000)
    queue.go(40, served=100)
    assert queue.speed == pytest.approx(2500, rel=0.05)


def test_requests_seen_between_arrival_and_claim_are_no_backlog():
    queue = Queue(running=8)
    queue.go(20, served=50)
    queue.go(600, served=5, admitted=5, running=2, unfinished=4)
    assert queue.speed == pytest.approx(5000)


def test_new_replicas_that_have_ended_nothing_yet_do_not_lower_the_speed():
    queue = Queue(running=250)
    queue.go(20, served=50)
    queue.go(5, served=50, replicas=4, running=1000)
    assert queue.speed == pytest.approx(5000)


def test_a_request_a_minute_gives_a_speed_that_holds_between_them():
    queue = Queue(running=2)
    for minute in range(20):
        queue.go(59)
        assert (queue.speed is None) == (minute == 0)
        if minute > 10:
            assert queue.speed == pytest.approx(100 / 60, rel=0.1)
        queue.go(1, served=1)


def test_the_first_few_of_many_running_requests_give_no_speed():
    queue = Queue(running=256)
    queue.go(10, served=1)
    assert queue.speed is None
    queue.go(10, served=20)
    assert queue.speed is not None


def test_a_bulk_load_is_not_taken_for_steady_arrivals():
    queue = Queue(running=8)
    queue.go(30, served=50, admitted=3)
    for admitted in [30_000] * 4 + [3] * 30:
        queue.go(1, served=50, admitted=admitted)
        assert queue.arrivals == pytest.approx(3)
    queue.go(25, served=50)
    assert queue.arrivals == 0
    queue.go(60, served=50, admitted=30_000, batch_id="b")
    assert queue.arrivals == 0


def test_a_sparse_stream_is_followed_while_its_flow_comes_and_goes():
    bulk = replace(BLANK, name="bulk", running=2)
    estimator = ModelEstimator(QueueStats(), [bulk], 0)
    for now in range(1, 10_000, 5):
        bulk = replace(bulk, served=now // 60, tokens=now // 60 * 100)
        stream = replace(BLANK, id=2 + now // 300, admitted=1)
        estimator.read([bulk, stream] if now % 300 < 100 else [bulk], now)
    assert estimator.stats.flows["flow"].arrivals == pytest.approx(1 / 300, rel=0.15)
    for now in range(10_000, 17_000, 5):
        estimator.read([bulk], now)
    assert list(estimator.stats.flows) == ["bulk"]


def test_a_new_estimator_continues_from_the_published_stats():
    first = Queue(running=8)
    first.go(30, served=50, admitted=3)
    published = QueueStats.model_validate_json(first.estimator.stats.model_dump_json())
    second = Queue(published, admitted=10**6, served=10**5, tokens=10**7, running=8)
    second.go(5, served=50, admitted=3)
    assert (second.speed, second.arrivals) == pytest.approx((5000, 3))
