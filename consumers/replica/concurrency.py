"""How many requests a replica keeps in its engine.

Too few, and slots stand idle. Too many, and requests wait inside the engine, where an urgent one
can't overtake them and no other replica can take them. So the level is what the engine runs of
ours, and a margin that waits. Nobody has to say what the engine can run, since it shows that:

- Nothing waits, though the level was used up. There is room, so the level rises, by a step that
  doubles each time. It first waits for a sign that the last step was taken up, since gauges lag.
- Some wait. Then what runs is all that can, be it for slots or for cache. On a shared server only
  our part of the figures counts.
- It preempts. Each waiting request would be let in, pushed out and computed again, so for a while
  the level aims at a cache that is nearly full, and not at a margin.
- It refuses. The level drops to what it has accepted, and later tries one more. Requests that end
  are still replaced, so only a server that runs none of ours gets a pause.

Nothing here waits or reads a clock.
"""

import math
from collections import deque

from queue_service.engines.protocol import Load

FIRST_LEVEL = 16
_FIRST_KNOWN_LEVEL = 128
"""Where the slots are known. Not all of them, since the cache may hold far fewer requests."""
_DOUBLES_UP_TO = 64
"""Beyond this a step adds half, since the last one overshoots."""
_MARGIN = 8
"""One request waits for this many that run."""
_LEFT_FOR_OTHERS = 64
"""After a refusal, one place in this many stays free a while, so that a newcomer can get in."""
_TAKEN_UP = 0.75
_FULL_CACHE = 0.97
_READINGS = 3
"""The level falls only as far as this many readings in a row allow."""
_PREEMPTION_SECONDS = 60
_HOLD_SECONDS = 1
_FIRST_PAUSE_SECONDS, _LONGEST_OWN_PAUSE_SECONDS = 0.25, 8
LONGEST_PAUSE_SECONDS = 60


class Level:
    def __init__(self, cap: int, slots: int | None) -> None:
        self._ceiling = min(cap, 2 * slots) if slots else cap
        first = min(slots + max(1, slots // _MARGIN), _FIRST_KNOWN_LEVEL) if slots else FIRST_LEVEL
        self.value = min(self._ceiling, first)
        self.paused_until = self.held_until = -math.inf
        self._step = self.value
        self._enough: deque[int] = deque(maxlen=_READINGS)
        self._last = Load(0, 0)
        self._preempted_at = -math.inf
        self._pause = _FIRST_PAUSE_SECONDS
        self._was_used_up = False
        self._ended = 0
        self._spare = 0.0

    def room(self, in_flight: int, now: float) -> int:
        return 0 if now < self.paused_until else max(0, self.value - in_flight)

    def is_rising(self, now: float) -> bool:
        """Whether a reading before the usual time would be of use."""
        is_free = now >= self.held_until and self.value < self._ceiling
        return is_free and self._was_used_up and not (self._last.waiting or self._is_tight(now))

    def on_filled(self) -> None:
        """The queue had enough for all the room."""
        self._was_used_up = True

    def on_ended(self) -> None:
        self._ended += 1
        self._pause = _FIRST_PAUSE_SECONDS

    def on_refused(self, others: int, retry_after: float | None, now: float) -> None:
        """`others` are still in flight. In a wave of refusals, the last one has the true count."""
        wait = min(retry_after or (_HOLD_SECONDS if others else self._pause), LONGEST_PAUSE_SECONDS)
        self._step, self._was_used_up = 1, False
        self.held_until = max(self.held_until, now + wait)
        if others:
            self.value = min(self.value, others - others // _LEFT_FOR_OTHERS)
            return
        # Not from one: it may be just the first in the queue that the server won't take.
        self.value = self._step = min(self._ceiling, FIRST_LEVEL)
        self.paused_until = now + wait
        self._pause = min(2 * self._pause, _LONGEST_OWN_PAUSE_SECONDS)

    def on_load(self, load: Load, in_flight: int, now: float) -> None:
        last, self._last = self._last, load
        if last.preemptions is not None and (load.preemptions or 0) > last.preemptions:
            self._preempted_at = now
        may_rise = (self._was_used_up or in_flight >= self.value) and now >= self.held_until
        if self._is_tight(now) and in_flight:
            self._fit(load, in_flight, may_rise=may_rise)
        elif not (load.waiting and in_flight):
            self._enough.clear()
            if may_rise and not load.waiting:
                if not self._is_taken_up(load, in_flight):
                    return  # It stays used up, so that the next reading comes soon.
                self._rise()
        elif load != last:
            # Places that are being refilled count as running, so that the margin covers that gap.
            in_use = max(in_flight, self.value) if self._was_used_up else in_flight
            self._follow(_ours(load, in_use), load, may_rise=may_rise)
        self._was_used_up = False

    def _is_tight(self, now: float) -> bool:
        return bool(self._last.cache_usage) and now - self._preempted_at < _PREEMPTION_SECONDS

    def _is_taken_up(self, load: Load, in_flight: int) -> bool:
        # Very short requests are in no gauge, and show only by ending.
        return load.running > _TAKEN_UP * in_flight or self._ended >= self.value

    def _rise(self) -> None:
        self.value = min(self._ceiling, self.value + self._step)
        longest = self.value if self.value < _DOUBLES_UP_TO else self.value // 2
        self._step, self._ended = min(2 * self._step, longest), 0

    def _fit(self, load: Load, in_flight: int, *, may_rise: bool) -> None:
        """A request takes its whole life to grow, so the level moves only as fast as they end."""
        misfit = min(_FULL_CACHE / (load.cache_usage or 1) - 1, 1)
        wanted = self.value + self._spare + misfit * min(self._ended, self.value)
        if load.waiting:
            ours = _ours(load, in_flight)
            wanted = min(wanted, ours + _margin(ours, load))
        # Or others who keep a shared cache full would be left all of it.
        wanted = max(wanted, math.isqrt(load.running))
        self._spare = wanted % 1
        self._move(int(wanted), may_rise=may_rise)

    def _follow(self, ours: float, load: Load, *, may_rise: bool) -> None:
        self._step = margin = _margin(ours, load)
        self._enough.append(round(ours) + margin)
        if self._enough[-1] > self.value or len(self._enough) == _READINGS:
            self._move(max(self._enough), may_rise=may_rise)

    def _move(self, wanted: int, *, may_rise: bool) -> None:
        self.value = max(1, min(wanted, self._ceiling if may_rise else self.value))
        self._step, self._ended = min(self._step, max(1, self.value // _MARGIN)), 0


def _ours(load: Load, in_flight: int) -> float:
    """How many of ours run, if they wait as often as anybody's."""
    return in_flight * (1 - load.waiting / max(load.running + load.waiting, in_flight))


def _margin(ours: float, load: Load) -> int:
    """The root is the same for all who share a server, so their parts of it draw level."""
    return max(1, int(ours / _MARGIN), math.isqrt(load.running))
