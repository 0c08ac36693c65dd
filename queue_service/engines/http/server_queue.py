"""Estimate how many attempts are queued inside a server, from their time to first output."""

import itertools
import math
import statistics
from collections import OrderedDict, deque

_GRACE_SECONDS = 0.25
_MIN_IN_FLIGHT = 16
"""A slow server looks like a full one, so the estimate never reduces concurrency below this."""
_LIGHT_LOAD = 24
"""With this few in flight, latency is the server's own, and not caused by our load."""
_TRUSTED_LOAD = 256
"""Light-load latency may include another client's queue, so above this only the baseline counts."""
_BASELINE_GROWTH = 1.5
_MAX_BASELINE_SECONDS = 2
"""Without a cap, two replicas on one server would each treat the other's queue as normal."""


class ServerQueue:
    """The attempts that were sent to a server and have produced no output yet.

    Servers start requests in order, so an attempt that a later one overtook is slow, not queued.
    The others count as queued after twice the usual time to first output.
    """

    def __init__(self) -> None:
        self._sent_at: OrderedDict[int, float] = OrderedDict()
        self._tickets = itertools.count()
        self._first_in_queue: int | None = None
        self._fastest = self._baseline = math.inf
        self._is_light = True
        self._light_latencies: deque[float] = deque([0], maxlen=_LIGHT_LOAD)

    def __len__(self) -> int:
        return len(self._sent_at)

    def add(self, now: float) -> int:
        ticket = next(self._tickets)
        if not self._sent_at:
            self._first_in_queue = ticket
        self._sent_at[ticket] = now
        return ticket

    def mark_started(self, ticket: int, now: float) -> None:
        if ticket not in self._sent_at:
            return
        seconds = now - self._sent_at[ticket]
        self._fastest = min(self._fastest, seconds)
        if self._is_light:
            self._light_latencies.append(seconds)
        if ticket == self._first_in_queue:
            # Prompts may have become longer. Only an attempt with none of ours ahead of it may
            # raise the baseline, or a standing queue would come to look normal.
            self._baseline = min(
                _BASELINE_GROWTH * (self._baseline + _GRACE_SECONDS), _MAX_BASELINE_SECONDS
            )
        self._baseline = max(self._fastest, min(self._baseline, seconds))
        while self._sent_at.popitem(last=False)[0] != ticket:
            pass

    def remove(self, ticket: int) -> None:
        self._sent_at.pop(ticket, None)

    def count_waiting(self, in_flight: int, now: float) -> int:
        self._is_light = in_flight <= _LIGHT_LOAD
        latency = max(self._baseline, statistics.median_low(self._light_latencies))
        by_latency = min(self._count_late(latency, now), in_flight - _MIN_IN_FLIGHT)
        return max(
            0, by_latency, min(self._count_late(self._baseline, now), in_flight - _TRUSTED_LOAD)
        )

    def _count_late(self, latency: float, now: float) -> int:
        before = now - 2 * latency - _GRACE_SECONDS
        return sum(sent_at < before for sent_at in self._sent_at.values())
