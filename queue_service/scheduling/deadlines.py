"""Decide which of a tenant's flows must go first to meet their deadlines.

Earliest deadline first meets every deadline that any order could. But it would also put a batch
that is due tomorrow before a request without a deadline. So it applies only to the flows up to the
last one that is at risk: for which the work due by then nearly fills the time that is left.
"""

from collections.abc import Iterable
from operator import itemgetter
from typing import TypeVar

SHARE_OF_THE_REST = 0.05
"""The tenant's other flows keep this share, or a batch that can't be on time would block them."""

_SAFETY = 1.5
_RUN_SECONDS = 30
"""The time allowed for a request to run, once it has started."""
_UNKNOWN_RATE_SECONDS = 300
"""Until the rate is measured, anything due this soon is at risk."""

T = TypeVar("T")


def at_risk(flows: Iterable[tuple[T, float, float]], rate: float | None) -> list[T]:
    """Return the flows that go first, in order.

    Each flow comes with its seconds left and its tokens. `rate` is the tenant's tokens per second.
    """
    by_deadline = sorted(flows, key=itemgetter(1))
    count, work = 0, 0.0
    for number, (_, seconds, tokens) in enumerate(by_deadline, 1):
        work += tokens
        if seconds <= (_RUN_SECONDS + _SAFETY * work / rate if rate else _UNKNOWN_RATE_SECONDS):
            count = number
    return [flow for flow, _, _ in by_deadline[:count]]
