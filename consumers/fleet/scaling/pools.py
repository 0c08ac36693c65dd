"""One pool's scaling state: its status, its measurements, and the delays on its count."""

import math
import statistics
from collections import deque
from dataclasses import dataclass

from queue_service.settings import ModelSettings

_ASSUMED_START_SECONDS = {True: 120, False: 3}
"""With an accelerator and without, until a start has been seen."""
_STARTS_KEPT = 5
_IDLE_SECONDS = (30, 900)
"""Limits on the default down delay, one start time, which costs at most twice the optimum."""


@dataclass(frozen=True, slots=True)
class PoolStatus:
    """A pool's current replicas, as the reconciler reports them to the scaler."""

    existing: int
    """Includes replicas that are starting or wait for a node."""
    ready: int
    is_stuck: bool
    """Whether the pool can't get more than `ready` for now."""
    loading_seconds: float | None = None
    """How long its newest ready replica took to load, once it had its accelerators."""


@dataclass(frozen=True, slots=True)
class Decision:
    """A pool's desired replica count, and the reason for it."""

    count: int
    reason: str


class SlidingMax:
    """A sliding-window maximum. It holds at most one entry for each distinct value."""

    def __init__(self) -> None:
        self._values: deque[tuple[int, float]] = deque()
        """Each value, with the time at which a lower one replaced it."""

    def add(self, value: int, now: float, seconds: float) -> int:
        if self._values:
            self._values[-1] = (self._values[-1][0], now)
        while self._values and self._values[-1][0] <= value:
            self._values.pop()
        self._values.append((value, math.inf))
        while self._values[0][1] + seconds <= now:
            self._values.popleft()
        return self._values[0][0]


class PoolState:
    """One pool's replica count, and its measured speed and start time."""

    def __init__(self, settings: ModelSettings) -> None:
        self.rules = settings.replicas
        self.status = PoolStatus(0, 0, is_stuck=False)
        self.count = 0
        self.speed: float | None = None
        """One replica's tokens per second."""
        self._assumed_start = _ASSUMED_START_SECONDS[settings.accelerator is not None]
        self._starts: deque[float] = deque(maxlen=_STARTS_KEPT)
        self._starting: deque[float | None] = deque()
        """When each starting replica began. None if it was adopted, or has been stuck."""
        self._initial = 0
        self._highs, self._lows = SlidingMax(), SlidingMax()

    @property
    def start_seconds(self) -> float:
        return statistics.median(self._starts) if self._starts else self._assumed_start

    @property
    def down_delay(self) -> float:
        if self.rules.down_delay is not None:
            return self.rules.down_delay
        least, most = _IDLE_SECONDS
        return min(max(self.start_seconds, least), most)

    @property
    def most(self) -> int:
        return self.delivers(self.rules.max)

    def delivers(self, count: int) -> int:
        """Return how many of `count` replicas the pool can really provide."""
        return min(count, self.status.ready) if self.status.is_stuck else count

    def head_start(self, now: float) -> float:
        """Return the total seconds by which starting replicas are ahead of new ones."""
        start = self.start_seconds
        return sum(min(now - since, start) for since in self._starting if since is not None)

    def adopt(self, status: PoolStatus, now: float, *, is_cold: bool) -> None:
        self._initial = (self.rules.initial or 0) if is_cold else 0
        self.count = min(max(status.existing, self._initial, self.rules.min), self.rules.max)
        self.status = status
        self._starting.extend([None] * max(status.existing - status.ready, 0))
        self._highs.add(self.count, now, math.inf)
        self._lows.add(-self.count, now, math.inf)

    def observe(self, status: PoolStatus, now: float) -> None:
        for _ in range(min(status.ready - self.status.ready, len(self._starting))):
            if (since := self._starting.popleft()) is not None:
                self._starts.append(now - since)
            elif status.loading_seconds is not None:
                # A wait caused by a shortage doesn't predict the next start, so use the load time.
                self._starts.append(status.loading_seconds)
        on_their_way = max(status.existing - status.ready, 0)
        while len(self._starting) > on_their_way:
            self._starting.pop()
        self._starting.extend([now] * (on_their_way - len(self._starting)))
        if status.is_stuck:
            self._starting = deque([None] * on_their_way)
        if status.is_stuck or status.ready >= self._initial:
            self._initial = 0
        self.status = status

    def move(self, wanted: int, now: float) -> None:
        """Rise to the least wanted during the up delay, or fall to the most in the down delay."""
        high = self._highs.add(max(wanted, self._initial), now, self.down_delay)
        low = -self._lows.add(-wanted, now, self.rules.up_delay)
        self.count = min(max(self.count, low), high)

    @property
    def is_warming_up(self) -> bool:
        return self._initial >= self.count > 0
