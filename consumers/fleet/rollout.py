"""Decide which of a model's replicas to start and to retire. This module doesn't call Ray.

A replica that runs on earlier settings is *outdated*. It is retired only when a new one is ready to
replace it, so a version that can't start costs no capacity.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from queue_service.consumers.fleet.state import ActorInfo, PoolHistory, count
from queue_service.consumers.specs import Pool

_SHARE_AT_ONCE = 0.25
_MAX_WAITING = 64
"""The limit per pool. Each waiting replica is a placement group, which every round polls."""


@dataclass(slots=True, eq=False)
class PoolTarget:
    """A configured pool, with its desired count and the replicas of its version."""

    pool: Pool
    history: PoolHistory = field(default_factory=PoolHistory)
    desired: int = 0
    reason: str = ""
    members: list[ActorInfo] = field(default_factory=list)
    is_stuck: bool = False
    """Whether it gets no nodes, or its replicas fail to start."""
    fallback: Pool | None = None
    """The last outdated version that served for this pool, until the new one takes over."""

    @property
    def ready(self) -> int:
        return count(self.members, "ready")

    @property
    def placed(self) -> int:
        return sum(member.is_placed for member in self.members)

    @property
    def missing(self) -> int:
        return max(self.desired - self.ready, 0)

    @property
    def step(self) -> int:
        """How many replicas are changed at once. An unproven version is tried on one."""
        return math.ceil(self.desired * _SHARE_AT_ONCE) if self.history.has_served else 1


@dataclass(slots=True)
class Moves:
    """The replicas to start and to retire in one round."""

    start: list[Pool] = field(default_factory=list)
    retire: list[ActorInfo] = field(default_factory=list)


@dataclass(slots=True)
class Rollout:
    """One model's pools and outdated replicas. A model that left the settings has no pools."""

    targets: list[PoolTarget] = field(default_factory=list)
    outdated: list[ActorInfo] = field(default_factory=list)

    @property
    def rollout_error(self) -> str | None:
        errors = (target.history.error for target in self.targets if self.is_broken(target))
        return next(errors, None)

    def is_broken(self, target: PoolTarget) -> bool:
        """Return whether a pool's new version fails while an old one exists."""
        return bool(target.desired and target.history.error and (target.fallback or self.outdated))

    def replaced_by(self, target: PoolTarget) -> list[ActorInfo]:
        """Return the outdated replicas that this pool replaces."""
        return [member for member in self.outdated if self._successor(member) is target]

    def replaceable(self, target: PoolTarget) -> int:
        """Return how many outdated replicas may be retired early, to make room for new ones."""
        # A backlog can make `desired` many times what the cluster holds.
        share = math.ceil((target.placed + len(self.outdated)) * _SHARE_AT_ONCE)
        starting = target.placed - target.ready
        return 0 if self.rollout_error else max(min(target.step, share) - starting, 0)

    def moves(self) -> Moves:
        moves, substitutes = Moves(), self._substitutes()
        kept = [member for members in substitutes.values() for member in members]
        moves.retire += set(self.outdated) - set(kept)
        for target, members in substitutes.items():
            if target.fallback and self.is_broken(target):
                room = _MAX_WAITING - count(members, "waiting")
                moves.start += [target.fallback] * min(target.missing - len(members), room)
        # The old version gets its accelerators back before the new one is tried again.
        may_start = not (moves.start or count(kept, "waiting"))
        for target, members in substitutes.items():
            _resize(target, len(members), moves, may_start=may_start or not target.history.error)
        return moves

    def _successor(self, member: ActorInfo) -> PoolTarget | None:
        def likeness(target: PoolTarget) -> tuple[bool, bool, bool]:
            may_run = target.pool.model.replicas.max > 0
            return may_run, _is_like(member, target), not target.history.has_served

        return max(self.targets, key=likeness, default=None)

    def _substitutes(self) -> dict[PoolTarget, list[ActorInfo]]:
        """Return the outdated replicas to keep, by the pool whose missing replicas they cover."""
        found: dict[PoolTarget, list[ActorInfo]] = {}
        spare: list[ActorInfo] = []
        for target in self.targets:
            old = sorted(
                self.replaced_by(target), key=lambda member: member.keep_priority, reverse=True
            )
            _remember(target, old)
            may_wait = self.is_broken(target)
            useful = [m for m in old if not m.gives_up and (m.is_placed or may_wait)]
            found[target] = useful[: target.missing]
            spare += (member for member in useful[target.missing :] if member.is_placed)
        for target, own in found.items():
            # A pool that may never fill must not keep another's old version alive for ever.
            fitting = [m for m in spare if not target.is_stuck or _is_like(m, target)]
            lent = set(fitting[: target.missing - len(own)])
            own += lent
            spare = [member for member in spare if member not in lent]
        return found


def _is_like(member: ActorInfo, target: PoolTarget) -> bool:
    had = member.pool.model.accelerator if member.pool else None
    return had == target.pool.model.accelerator


def _remember(target: PoolTarget, old: Sequence[ActorInfo]) -> None:
    has_taken_over = target.ready and not (old and target.missing)
    if has_taken_over or any(member.gives_up for member in old):
        target.fallback = None
    elif served := next((m.pool for m in old if m.state == "ready" and m.pool), None):
        target.fallback = served


def _resize(target: PoolTarget, substitutes: int, moves: Moves, *, may_start: bool) -> None:
    history = target.history
    members = [member for member in target.members if not member.gives_up]
    members.sort(key=lambda member: member.keep_priority, reverse=True)
    moves.retire += [member for member in target.members if member.gives_up]
    moves.retire += members[target.desired :]
    wanted = target.desired
    if substitutes:
        wanted = min(wanted, max(target.ready + target.step, target.desired - substitutes))
    if history.error and not target.ready:
        wanted = min(wanted, 1)
    missing = wanted - len(members) - len(history.retry_times)
    if may_start:
        moves.start += [target.pool] * min(missing, _MAX_WAITING - count(members, "waiting"))
