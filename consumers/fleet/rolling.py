"""Which of a model's replicas to start and to retire. Nothing here touches Ray.

A replica that runs on earlier settings is outdated. It goes only when a new one is ready in its
place, so a version that can't start takes nothing away.
"""

import math
from dataclasses import dataclass, field

from queue_service.consumers.fleet.members import Member, Record, count
from queue_service.consumers.fleet.posts import Pool

_SHARE_AT_ONCE = 0.25
_MOST_WAITING = 64
"""Of one pool. Each is a placement group, which is looked at in every round."""


@dataclass(slots=True)
class Target:
    """A pool of the settings, and the replicas of its version."""

    pool: Pool
    record: Record = field(default_factory=Record)
    desired: int = 0
    reason: str = ""
    members: list[Member] = field(default_factory=list)

    @property
    def ready(self) -> int:
        return count(self.members, "ready")

    @property
    def placed(self) -> int:
        return sum(member.is_placed for member in self.members)

    @property
    def step(self) -> int:
        """How many replicas are changed at once. An unproven version is tried on one."""
        return math.ceil(self.desired * _SHARE_AT_ONCE) if self.record.has_served else 1


@dataclass(slots=True)
class Moves:
    start: list[Pool] = field(default_factory=list)
    retire: list[Member] = field(default_factory=list)


@dataclass(slots=True)
class Roster:
    """A model's pools, which are none where the settings have lost it."""

    targets: list[Target] = field(default_factory=list)
    outdated: list[Member] = field(default_factory=list)
    fallback: Pool | None = None
    """The last outdated version that was seen to serve, until the new one has taken over."""

    @property
    def rollout_error(self) -> str | None:
        errors = (t.record.error for t in self.targets if t.desired and t.record.error)
        return next(errors, None) if self.fallback or self.outdated else None

    @property
    def uncovered(self) -> int:
        """How many of the desired replicas are not both new and ready."""
        return sum(max(target.desired - target.ready, 0) for target in self.targets)

    def replaced_by(self, target: Target) -> list[Member]:
        """The outdated replicas that count with one pool."""
        return [member for member in self.outdated if self._heir(member) is target]

    def replaceable(self, target: Target) -> int:
        """How many outdated replicas may go ahead of their heirs, for want of room."""
        return 0 if self.rollout_error else max(target.step - (target.placed - target.ready), 0)

    def moves(self) -> Moves:
        self._remember()
        moves = Moves()
        kept = self._keep_outdated(moves)
        # The old version gets its accelerators back before the new one is tried again.
        may_start = not (moves.start or count(kept, "waiting"))
        for target in self.targets:
            standing_in = len(set(kept) & set(self.replaced_by(target)))
            _resize(target, standing_in, moves, may_start=may_start or not target.record.error)
        return moves

    def _heir(self, member: Member) -> Target | None:
        had = member.pool.model.accelerator if member.pool else None

        def likeness(target: Target) -> tuple[bool, bool, bool]:
            model = target.pool.model
            return model.replicas.max > 0, model.accelerator == had, not target.record.has_served

        return max(self.targets, key=likeness, default=None)

    def _remember(self) -> None:
        if any(target.desired for target in self.targets) and not self.uncovered:
            self.fallback = None
        elif served := next((m.pool for m in self.outdated if m.state == "ready" and m.pool), None):
            self.fallback = served

    def _keep_outdated(self, moves: Moves) -> list[Member]:
        restored = self.fallback if self.rollout_error else None
        useful = [
            member
            for member in self.outdated
            if not member.gives_up and (member.state != "waiting" or restored)
        ]
        kept = sorted(useful, key=lambda member: member.worth, reverse=True)[: self.uncovered]
        moves.retire += set(self.outdated) - set(kept)
        if any(member.gives_up for member in self.outdated):
            self.fallback = None
        elif restored:
            room = _MOST_WAITING - count(kept, "waiting")
            moves.start += [restored] * min(self.uncovered - len(kept), room)
        return kept


def _resize(target: Target, standing_in: int, moves: Moves, *, may_start: bool) -> None:
    record = target.record
    members = [member for member in target.members if not member.gives_up]
    members.sort(key=lambda member: member.worth, reverse=True)
    moves.retire += [member for member in target.members if member.gives_up]
    moves.retire += members[target.desired :]
    wanted = target.desired
    if standing_in:
        wanted = min(wanted, max(target.ready + target.step, target.desired - standing_in))
    if record.error and not target.ready:
        wanted = min(wanted, 1)
    missing = wanted - len(members) - len(record.rests_until)
    if may_start:
        moves.start += [target.pool] * min(missing, _MOST_WAITING - count(members, "waiting"))
