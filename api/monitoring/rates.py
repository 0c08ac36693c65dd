"""How fast a model's queue fills and empties, from its last minute."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from queue_service.api.monitoring.schemas import Rates
from queue_service.ledger.stats.history import SAMPLE_SECONDS, Figures
from queue_service.ledger.stats.queue_stats import Outlook, Tally

PACE_SECONDS = 65
"""A minute, and the step that is under way."""

GROWTH_SECONDS = 240
"""How far back a backlog of arrays is looked at, to tell whether it keeps growing."""

_NOISE = 0.05
_STREAK = 3
"""Arrivals in this many steps running are no burst, which may straddle two."""


@dataclass(frozen=True, slots=True)
class Pace:
    """Requests a second, in the form that says best what will happen next."""

    arriving: float = 0
    """Those that keep coming. A burst does not."""
    ending: float = 0
    """Those that replicas ended, while they had work."""

    @property
    def is_losing(self) -> bool:
        return self.arriving > self.ending * (1 + _NOISE)

    def seconds_to_clear(self, requests: int) -> float | None:
        gain = self.ending - self.arriving
        return requests / gain if requests and gain > self.ending * _NOISE else None


def pace_of(steps: Sequence[Figures], most_arriving: float = math.inf) -> Pace:
    # A backlog that stood still, in a pause or a cold start, says nothing of the replicas' speed.
    busy = [step.ending for step in steps if step.running or (step.queued and step.ending)]
    arriving = min(_lasting([step.arriving for step in steps]), most_arriving)
    return Pace(arriving, fmean(busy) if busy else 0)


def steady_arrivals(flows: Sequence[Tally], outlook: Outlook, steps: Sequence[Figures]) -> float:
    """The most that can be said to keep arriving, given the model's flows and its last minutes.

    A batch or a job that is sent as arrays has an end, however long it takes to come in. So lines
    of batches never count, and arrays count once the backlog has grown for minutes on end.
    """
    if not any(flow.queued and (flow.batch_id or flow.in_array) for flow in flows):
        return math.inf
    finite = set() if _keeps_growing(steps) else {flow.name for flow in flows if flow.in_array}
    return sum(flow.arrivals for name, flow in outlook.flows.items() if name not in finite)


def _keeps_growing(steps: Sequence[Figures]) -> bool:
    """The window of a `map` also gives peaks that differ, but its backlog falls between them."""
    queued, minute = [step.queued for step in reversed(steps)], 60 // SAMPLE_SECONDS
    starts = range(0, GROWTH_SECONDS // SAMPLE_SECONDS, minute)
    peaks = [max(queued[start : start + minute], default=0) for start in starts]
    rises = all(later > earlier for later, earlier in pairwise(peaks))
    return rises and min(queued[:minute]) > peaks[2]


def _lasting(arrivals: Sequence[float]) -> float:
    """The rate that has held all through the minute, or else through its last steps."""
    if len(arrivals) < _STREAK:
        return 0
    half = len(arrivals) // 2
    return max(min(fmean(arrivals[:half]), fmean(arrivals[half:])), min(arrivals[-_STREAK:]))


def rates_of(steps: Sequence[Figures]) -> Rates | None:
    if not steps:
        return None
    mean = Figures(*(round(fmean(column), 3) for column in zip(*steps, strict=True)))
    return Rates(arriving=mean.arriving, ending=mean.ending, tokens=mean.tokens)
