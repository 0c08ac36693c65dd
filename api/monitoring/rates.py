"""Estimate how fast a model's queue fills and drains, from its recent history."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from queue_service.api.monitoring.schemas import Rates
from queue_service.ledger.stats.history import SAMPLE_SECONDS, HistoryPoint
from queue_service.ledger.stats.queue_stats import FlowCounts, QueueStats

THROUGHPUT_SECONDS = 65
"""One minute, plus the sample that is in progress."""

GROWTH_SECONDS = 240
"""How much history is used to decide whether a backlog of arrays keeps growing."""

_NOISE = 0.05
_STREAK = 3
"""Arrivals in this many consecutive samples are a steady load. A burst may span two."""


@dataclass(frozen=True, slots=True)
class Throughput:
    """Requests a second, smoothed to predict what happens next."""

    arriving: float = 0
    """The steady arrival rate, without bursts."""
    ending: float = 0
    """The completion rate while the replicas had work."""

    @property
    def is_falling_behind(self) -> bool:
        return self.arriving > self.ending * (1 + _NOISE)

    def seconds_to_clear(self, requests: int) -> float | None:
        gain = self.ending - self.arriving
        return requests / gain if requests and gain > self.ending * _NOISE else None


def throughput_of(steps: Sequence[HistoryPoint], most_arriving: float = math.inf) -> Throughput:
    # Skip samples from a pause or a cold start, which say nothing of the replicas' speed.
    busy = [step.ending for step in steps if step.running or (step.queued and step.ending)]
    arriving = min(_lasting([step.arriving for step in steps]), most_arriving)
    return Throughput(arriving, fmean(busy) if busy else 0)


def steady_arrivals(
    flows: Sequence[FlowCounts], stats: QueueStats, steps: Sequence[HistoryPoint]
) -> float:
    """An upper limit on the steady arrival rate, from the model's flows and recent history.

    A batch, or a job that is sent as arrays, is finite however long it takes to arrive. So batch
    lines never count, and arrays count only once the backlog has grown for several minutes.
    """
    if not any(flow.queued and (flow.batch_id or flow.in_array) for flow in flows):
        return math.inf
    finite = set() if _keeps_growing(steps) else {flow.name for flow in flows if flow.in_array}
    return sum(flow.arrivals for name, flow in stats.flows.items() if name not in finite)


def _keeps_growing(steps: Sequence[HistoryPoint]) -> bool:
    """Whether the backlog rose every minute. The SDK's `map` has peaks too, but dips in between."""
    queued, minute = [step.queued for step in reversed(steps)], 60 // SAMPLE_SECONDS
    starts = range(0, GROWTH_SECONDS // SAMPLE_SECONDS, minute)
    peaks = [max(queued[start : start + minute], default=0) for start in starts]
    rises = all(later > earlier for later, earlier in pairwise(peaks))
    return rises and min(queued[:minute]) > peaks[2]


def _lasting(arrivals: Sequence[float]) -> float:
    """The rate that held for the whole minute, or else for its last few samples."""
    if len(arrivals) < _STREAK:
        return 0
    half = len(arrivals) // 2
    return max(min(fmean(arrivals[:half]), fmean(arrivals[half:])), min(arrivals[-_STREAK:]))


def rates_of(steps: Sequence[HistoryPoint]) -> Rates | None:
    if not steps:
        return None
    mean = HistoryPoint(*(round(fmean(column), 3) for column in zip(*steps, strict=True)))
    return Rates(arriving=mean.arriving, ending=mean.ending, tokens=mean.tokens)
