"""How many replicas one model needs at this moment, over all its pools, and why."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from queue_service.base import wording
from queue_service.consumers.fleet.scaling.pools import PoolState
from queue_service.ledger.stats.demand import Demand

_BUSY = 0.85
"""Steady arrivals may use this share of the replicas. The rest absorbs fluctuations."""
_DEADLINE_SHARE = 0.8
"""The share of the time to a deadline that is planned for. The rest covers estimation errors."""
_CLEARING_STARTS = 3
"""A backlog is cleared in this many start times, so a new replica works for two of them."""
_LEAST_CLEARING_SECONDS = 10
_SETTLED_SECONDS = 2
"""A backlog that lasts this long means that replicas are full, not just about to claim."""
_LONG_RUN_SECONDS = 30
"""One replica is kept per this many seconds of running work, which would otherwise requeue."""
_MAX_SPEED_RATIO = 20
"""A pool's speed is assumed to be within this factor of the mean."""


@dataclass(frozen=True, slots=True)
class Need:
    """A replica count, and the reason for it."""

    count: int
    cause: str


class NeedEstimator:
    """Estimates one model's replica count from successive readings of its demand."""

    def __init__(self, pools: Sequence[PoolState]) -> None:
        self._pools = pools
        self._last: Demand | None = None
        self._now = 0.0
        self._full_since: float | None = None
        self._slots: float | None = None
        """The requests that a replica held when it was last full."""
        self._pace = Need(sum(pool.count for pool in pools), "the backlog is being cleared")

    def assess(self, demand: Demand, now: float) -> Need:
        last, self._last, self._now = self._last or demand, demand, now
        # A reading can fall between an arrival and its claim, and that is no backlog.
        arrived = max(demand.admitted - last.admitted, 0)
        self._learn_slots(demand, is_full=demand.queued > arrived)
        if demand.speed and (demand.speed != last.speed or not self._pools[0].speed):
            self._learn_speeds(demand.speed)
        if demand.backlog <= arrived:
            self._pace = Need(0, "")
        if not (demand.has_work or arrived):
            return Need(0, "nothing is queued or running")
        needs = self._measured(demand, demand.speed) if demand.speed else self._guessed(demand)
        unfinished = demand.backlog + demand.running + demand.retrying
        least = Need(1, f"{_requests(unfinished)} unfinished" if unfinished else "requests come in")
        return max(*needs, least, key=lambda need: need.count)

    @property
    def _ready(self) -> int:
        return sum(pool.status.ready for pool in self._pools)

    def _learn_slots(self, demand: Demand, *, is_full: bool) -> None:
        if not (is_full and demand.running and self._ready):
            self._full_since = None
        elif self._full_since is None:
            self._full_since = self._now
        elif self._now - self._full_since >= _SETTLED_SECONDS:
            self._slots = max(demand.running / self._ready, 1)

    def _learn_speeds(self, mean: float) -> None:
        """Update pool speeds. What the other pools don't explain of the mean goes to the last."""
        *others, last = [pool for pool in self._pools if pool.status.ready] or self._pools[:1]
        for pool in (self._pools[0], *others):
            pool.speed = pool.speed or mean
        rest = mean * self._ready - sum(p.status.ready * (p.speed or 0) for p in others)
        speed = rest / last.status.ready if others else mean
        last.speed = min(max(speed, mean / _MAX_SPEED_RATIO), mean * _MAX_SPEED_RATIO)

    def _guessed(self, demand: Demand) -> Iterator[Need]:
        """Yield estimates for use until enough requests have ended to measure a speed."""
        unfinished = demand.backlog + demand.running
        if target := next(filter(None, (p.rules.target_in_flight for p in self._pools)), None):
            cause = f"{_requests(unfinished)} unfinished, at {target:g} a replica"
            yield Need(math.ceil(unfinished / target), cause)
            return
        if self._slots and self._full_since is not None:
            # The running requests have already taken this long, so this underestimates.
            seconds = demand.backlog / self._slots * (self._now - self._full_since)
            count = min(math.ceil(seconds / self._clearing_seconds()), self._fillable(demand))
            yield Need(count, f"{_requests(demand.backlog)} queued, and few have ended yet")
        # Only removing a replica can show how many are enough.
        kept = self._ready if demand.backlog or self._slots else self._ready - 1
        yield Need(min(kept, self._fillable(demand)), f"{_requests(unfinished)} unfinished")

    def _measured(self, demand: Demand, speed: float) -> Iterator[Need]:
        each = f"{_rate(speed / demand.size)} a replica"
        cause = f"requests arrive at {_rate(demand.arrivals / demand.size)}, and end at {each}"
        yield Need(self._replicas_for(demand.arrivals / _BUSY, speed), cause)
        fillable, seconds = self._fillable(demand), self._clearing_seconds()
        long_runs = math.ceil(demand.running * demand.size / speed / _LONG_RUN_SECONDS)
        yield Need(min(long_runs, fillable, self._ready), f"{_requests(demand.running)} running")
        if not demand.backlog:
            return
        count = self._replicas_to_end(demand.tokens, seconds, demand, speed)
        within = wording.duration(seconds)
        cause = f"{_requests(demand.backlog)} queued, to clear within {within} at {each}"
        yield Need(min(count, fillable), cause)
        # If the count fell with the backlog, the last requests would take arbitrarily long.
        kept = min(max(count, self._pace.count), fillable, sum(pool.count for pool in self._pools))
        self._pace = Need(kept, f"{_requests(demand.backlog)} still queued, and ending at {each}")
        yield self._pace
        for deadline in demand.deadlines:
            seconds = deadline.seconds * _DEADLINE_SHARE
            count = self._replicas_to_end(deadline.tokens, seconds, demand, speed)
            what = "a batch's window ends" if deadline.is_batch else "a deadline comes"
            work = f"about {max(round(deadline.tokens / demand.size), 1):,} to run by then"
            cause = f"{what} in {wording.duration(deadline.seconds)}, with {work} at {each}"
            yield Need(min(count, fillable), cause)

    def _fillable(self, demand: Demand) -> int:
        return math.ceil((demand.backlog + demand.running) / (self._slots or 1))

    def _growing_pool(self) -> PoolState:
        return next((pool for pool in self._pools if pool.count < pool.most), self._pools[-1])

    def _clearing_seconds(self) -> float:
        stated = [seconds for pool in self._pools if (seconds := pool.rules.clear_within)]
        usual = _CLEARING_STARTS * self._growing_pool().start_seconds
        return min(stated, default=max(usual, _LEAST_CLEARING_SECONDS))

    def _replicas_to_end(self, tokens: float, seconds: float, demand: Demand, speed: float) -> int:
        """Return the replicas needed to process `tokens` in `seconds`, allowing for start time."""
        output = sum(pool.status.ready * (pool.speed or speed) for pool in self._pools)
        spare = output - demand.arrivals
        if tokens <= spare * seconds:
            return self._replicas_for(demand.arrivals + tokens / seconds, speed)
        start = self._growing_pool().start_seconds
        # A deadline sooner than a start can't be met, but similar ones may follow.
        working = max(seconds - start, start / 2, 1)
        early = sum(pool.head_start(self._now) * (pool.speed or speed) for pool in self._pools)
        more = max(tokens - spare * (start + working) - early, 0) / working
        return self._replicas_for(output + more, speed)

    def _replicas_for(self, output: float, mean: float) -> int:
        """Return the replicas for a token rate: each pool's `min` first, then pools in order."""
        count = sum(pool.delivers(pool.rules.min) for pool in self._pools)
        output -= sum(pool.delivers(pool.rules.min) * (pool.speed or mean) for pool in self._pools)
        if output <= 0:
            return max(count + _whole(output / mean), 0)
        for pool in self._pools:
            room, speed = pool.most - pool.delivers(pool.rules.min), pool.speed or mean
            if _whole(output / speed) <= room:
                return count + _whole(output / speed)
            count, output = count + room, output - room * speed
        return count + _whole(output / mean)


def _whole(replicas: float) -> int:
    """Round up, ignoring floating-point error."""
    return math.ceil(replicas - 1e-6)


def _requests(count: int) -> str:
    return "1 request is" if count == 1 else f"{count:,} requests are"


def _rate(per_second: float) -> str:
    return f"{wording.rate(per_second)}/s"
