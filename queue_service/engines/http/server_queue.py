"""Tell from first outputs how many of our attempts wait inside a server, whatever it reports."""

import itertools
import math
import statistics
from collections import OrderedDict, deque

_GRACE_SECONDS = 0.25
_ALWAYS_IN_FLIGHT = 16
"""This is a guess, and a slow server looks like a full one. So it takes nobody below this."""
_LIGHT_LOAD = 24
"""What first outputs take with so few in flight is the server's own pace, and not our doing."""
_TRUSTED_LOAD = 256
"""That pace may be another client's queue, so it takes nobody above this."""
_SLOWING = 1.5
_SLOWEST_NORMAL_SECONDS = 2
"""Or two replicas on one server would each take the other's queue for normal, and outbid it."""


class Line:
    """The attempts that a server has not begun, as far as can be seen.

    Servers begin requests in order. So one that a later one has overtaken is slow and not waiting,
    and the others wait once they have been silent for twice as long as a first output takes.
    """

    def __init__(self) -> None:
        self._sent_at: OrderedDict[int, float] = OrderedDict()
        self._tickets = itertools.count()
        self._unhindered: int | None = None
        self._quickest = self._normal = math.inf
        self._is_light = True
        self._when_light: deque[float] = deque([0], maxlen=_LIGHT_LOAD)

    def __len__(self) -> int:
        return len(self._sent_at)

    def join(self, now: float) -> int:
        ticket = next(self._tickets)
        if not self._sent_at:
            self._unhindered = ticket
        self._sent_at[ticket] = now
        return ticket

    def begin(self, ticket: int, now: float) -> None:
        if ticket not in self._sent_at:
            return
        seconds = now - self._sent_at[ticket]
        self._quickest = min(self._quickest, seconds)
        if self._is_light:
            self._when_light.append(seconds)
        if ticket == self._unhindered:
            # Prompts may have grown. Only one with none of ours ahead can show that, or a standing
            # queue would come to look normal.
            self._normal = min(_SLOWING * (self._normal + _GRACE_SECONDS), _SLOWEST_NORMAL_SECONDS)
        self._normal = max(self._quickest, min(self._normal, seconds))
        while self._sent_at.popitem(last=False)[0] != ticket:
            pass

    def leave(self, ticket: int) -> None:
        self._sent_at.pop(ticket, None)

    def overdue(self, in_flight: int, now: float) -> int:
        self._is_light = in_flight <= _LIGHT_LOAD
        pace = max(self._normal, statistics.median_low(self._when_light))
        by_pace = min(self._silent(pace, now), in_flight - _ALWAYS_IN_FLIGHT)
        return max(0, by_pace, min(self._silent(self._normal, now), in_flight - _TRUSTED_LOAD))

    def _silent(self, usual: float, now: float) -> int:
        before = now - 2 * usual - _GRACE_SECONDS
        return sum(sent_at < before for sent_at in self._sent_at.values())
