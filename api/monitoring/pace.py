"""How fast a model's queue fills and empties, from its last minute."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from queue_service.api.monitoring.schemas import Rates
from queue_service.ledger.history import Figures

PACE_SECONDS = 65
"""A minute, and the step that is under way."""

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


def pace_of(steps: Sequence[Figures]) -> Pace:
    # A backlog that stood still, in a pause or a cold start, says nothing of the replicas' speed.
    busy = [step.ending for step in steps if step.running or (step.queued and step.ending)]
    return Pace(_lasting([step.arriving for step in steps]), fmean(busy) if busy else 0)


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
