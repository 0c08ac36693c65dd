"""Decide who may take a slot from whom.

A request is *urgent* if a lower priority has a slot, or if its tenant is far below its share. Its
*victim* leaves the engine but stays with the replica, which resumes it from its output so far. So
it loses no attempt, and usually finds its prompt still cached.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from queue_service.scheduling.fair import FairScheduler
from queue_service.scheduling.flow import Share

LONGEST_DELAY_SECONDS = 30
"""A request that preemption has delayed this long in all goes back, and is not preempted again."""
LITTLE_SECONDS = 1
"""A request that can't resume is preempted only if it has run no longer than this."""

_FAR_BELOW = 2
"""A tenant may preempt until it has 1/N of the slots of the tenant with the most, by weight."""


class Outputs(Protocol):
    """What the replica knows of its requests' output, by claim token."""

    def can_resume(self, token: int) -> bool: ...
    def is_streamed(self, token: int) -> bool: ...


@dataclass(slots=True, eq=False, kw_only=True)
class HeldRequest:
    """A claimed request, in the engine or outside it."""

    token: int
    share: Share
    held_at: float
    unread: float = 0
    """The bytes of its prompt that the engine has to compute."""
    has_cached_prefix: bool = False
    new_keys: list[bytes] = field(default_factory=list)
    """The keys of its path that may not be cached."""
    follows: "HeldRequest | None" = None
    """A request that is still computing a prefix of this one."""
    sent_at: float | None = None
    """None while it is outside the engine."""
    started_at: float | None = None
    """When its first output since `sent_at` came."""
    is_pinned: bool = False
    """Whether it must stay in this engine."""
    has_run: bool = False
    displaced_at: float | None = None
    delay: float = 0
    """The seconds that earlier preemptions have cost it."""
    victims: int = 0
    victim_at: float = -math.inf

    def is_protected(self, now: float) -> bool:
        waited = 0 if self.displaced_at is None else now - self.displaced_at
        return self.is_pinned or self.delay + waited >= LONGEST_DELAY_SECONDS

    def may_be_preempted(self, outputs: Outputs, now: float) -> bool:
        if self.sent_at is None or self.is_protected(now):
            return False
        if self.started_at is not None and outputs.can_resume(self.token):
            return True
        is_little = now - (self.started_at or self.sent_at) <= LITTLE_SECONDS
        return is_little and not outputs.is_streamed(self.token)


@dataclass(slots=True)
class Holding:
    """The requests of one share that a replica holds."""

    requests: dict[int, HeldRequest] = field(default_factory=dict)
    unstarted: dict[int, HeldRequest] = field(default_factory=dict)
    sent: int = 0

    @property
    def started(self) -> int:
        return len(self.requests) - len(self.unstarted)


class Standings:
    """Compares the shares that have requests in one engine, at one moment."""

    def __init__(self, holdings: Mapping[Share, Holding], fair: FairScheduler) -> None:
        self._holdings = holdings
        self._fair = fair
        self._lowest = min((share.priority for share in holdings), default=math.inf)
        self.largest = max(
            (share for share, holding in holdings.items() if holding.sent),
            key=self.rank_as_victim,
            default=None,
        )
        """The share that loses a slot first."""

    def rank_as_victim(self, share: Share) -> tuple[int, float]:
        return -share.priority, self._holdings[share].sent / self._fair.weight(share)

    def outranks(self, share: Share) -> bool:
        return share.priority > self._lowest

    def slots_owed(self, share: Share, capacity: int) -> int:
        """Return how many slots in all a share may have by preempting another of its priority."""
        rival, fair = self.largest, self._fair
        if rival is None or rival == share or rival.priority != share.priority:
            return 0
        if fair.turns_behind(share, rival) < 0:
            return 0  # It has few slots because its requests use many tokens.
        own = self._holdings.get(share) or Holding()
        taken = own.started + sum(request.victims > 0 for request in own.unstarted.values())
        together = min(self._holdings[rival].sent + taken, capacity)
        weight = fair.weight(share)
        return int((together + 1) * weight / (_FAR_BELOW * fair.weight(rival) + weight))

    def victims_for(self, share: Share, among: Iterable[HeldRequest]) -> list[HeldRequest]:
        """Return the requests that a share may displace, if they allow it."""
        is_owed = not self.outranks(share)
        return [
            request
            for request in among
            if request.share.priority < share.priority
            or (is_owed and request.share == self.largest)
        ]
