"""A scaler in a closed loop with the real estimator, a fluid queue and slow-starting replicas."""

from queue_service.consumers.fleet.scaling.pools import PoolStatus
from queue_service.consumers.fleet.scaling.scaler import Scaler
from queue_service.consumers.maintenance.estimator import ModelEstimator
from queue_service.ledger.stats.deadlines import Expiry
from queue_service.ledger.stats.demand import compute_demand
from queue_service.ledger.stats.queue_stats import FlowCounts, QueueStats
from queue_service.settings import ModelSettings

SLOTS = 8


def pool(name="chat", **replicas):
    return ModelSettings(name=name, engine="simulated", replicas={"min": 0, "max": 4} | replicas)


class Rig:
    def __init__(self, *pools, rates=None, start=4):
        """`rates` are each pool's requests a second for one replica."""
        self.pools, self.rates, self.start = pools, rates or [10] * len(pools), start
        self.scaler, self.estimator = Scaler(pools), ModelEstimator(QueueStats(), [], 0)
        self.replicas = [[] for _ in pools]
        self.limits = [None] * len(pools)
        """How many of each pool's replicas can have an accelerator."""
        self.now, self.admitted, self.served = 0, 0, 0.0
        self.due = None
        self.history = []

    @property
    def counts(self):
        return tuple(map(len, self.replicas))

    @property
    def unfinished(self):
        return self.admitted - int(self.served)

    def run(self, seconds, arrivals=0):
        """Return the counts of each second."""
        for _ in range(seconds):
            self.now, self.admitted = self.now + 1, self.admitted + arrivals
            statuses = list(map(self._pool_status, self.replicas, self.limits))
            output = sum(s.ready * rate for s, rate in zip(statuses, self.rates, strict=True))
            self.served = min(self.served + output, self.admitted)
            demand = self._demand(sum(status.ready for status in statuses))
            self.decisions = self.scaler.decide({"chat": demand}, statuses, self.now)
            for replicas, decision in zip(self.replicas, self.decisions, strict=True):
                replicas += [self.now + self.start] * (decision.count - len(replicas))
                del replicas[decision.count :]
            self.history.append(self.counts)
        return self.history[-seconds:]

    def _pool_status(self, replicas, limit):
        is_stuck = limit is not None and len(replicas) > limit
        if is_stuck:
            replicas[limit:] = [self.now + self.start] * (len(replicas) - limit)
        return PoolStatus(len(replicas), sum(at <= self.now for at in replicas), is_stuck)

    def _demand(self, ready):
        running = min(self.unfinished, ready * SLOTS)
        tally = FlowCounts(
            id=1,
            name="flow",
            model="chat",
            tenant="a",
            priority=0,
            has_ready=self.unfinished > running,
            admitted=self.admitted,
            unfinished=self.unfinished,
            served=int(self.served),
            tokens=100 * int(self.served),
            running=running,
            replicas=ready,
        )
        self.estimator.read([tally], self.now)
        due = [Expiry(flow=1, ahead=tally.queued, seconds=self.due - self.now)] if self.due else []
        return compute_demand([tally], self.estimator.stats, [], due)
