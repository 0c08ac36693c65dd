"""Preempt replicas to free accelerators for another pool, one preemption at a time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from queue_service.consumers.fleet import preemption_policy
from queue_service.consumers.fleet.nodes import Node, suitable
from queue_service.consumers.fleet.rollout import Roster, Target
from queue_service.consumers.fleet.specs import Pool
from queue_service.consumers.fleet.state import Member
from queue_service.ledger.stats.demand import Demand
from queue_service.settings.service import WorkerSettings

PLACING_SECONDS = 2
"""The time within which Ray places whatever it has room for."""
_IDLE_SECONDS = 10
_SPARE_SECONDS = 45
"""The time that a preemption may take beyond the victims' drain."""


@dataclass(frozen=True, slots=True)
class _Handover:
    """A preemption in progress. It is done when `goal` replicas of `version` are placed."""

    target: Target
    version: str
    """The target's version, or its fallback's."""
    goal: int
    failures: int
    nodes: Sequence[Node]
    until: float

    def is_done(self, members: Sequence[Member]) -> bool:
        has_failed = self.target.record.failures > self.failures
        return has_failed or _placed(members, self.version) >= min(self.goal, self.target.desired)


class Handovers:
    """Starts and tracks preemptions."""

    def __init__(self, rules: WorkerSettings) -> None:
        self._rules = rules
        self._open: _Handover | None = None
        self._busy_at: dict[str, float] = {}
        self._placed_at: dict[str, float] = {}
        self._admitted: dict[str, int] = {}
        self._demands: Mapping[str, Demand] = {}

    def observe(self, demands: Mapping[str, Demand], members: Sequence[Member], now: float) -> None:
        self._demands = demands
        for model, demand in demands.items():
            if demand.has_work or demand.admitted > self._admitted.get(model, math.inf):
                self._busy_at[model] = now
        self._admitted = {model: demand.admitted for model, demand in demands.items()}
        self._placed_at |= {member.model: now for member in members if member.is_placed}
        if self._open is None:
            return
        target = self._open.target
        if now > self._open.until:
            # Work outside the fleet took the freed accelerators. The wait starts again.
            target.record.short_since, self._open = now, None
        elif self._open.is_done(members):
            self._open = None

    @property
    def receiver(self) -> Target | None:
        """The pool for which accelerators are being freed."""
        return self._open.target if self._open else None

    def holds_back(self, pool: Pool | None) -> bool:
        """Return whether a pool must wait, because Ray might give it the freed accelerators."""
        if self._open is None or pool is None or (wanted := pool.model.accelerator) is None:
            return False
        is_rival = pool.version != self._open.version
        return is_rival and bool(suitable(wanted, self._open.nodes))

    def begin(
        self,
        rosters: Mapping[str, Roster],
        members: Sequence[Member],
        nodes: Sequence[Node],
        patience: float,
        now: float,
    ) -> list[tuple[Member, str]]:
        """Start a preemption if one is due. Return the replicas to retire, each with the reason."""
        if self._open:
            return []
        scene = preemption_policy.Scene(
            members=members,
            nodes=nodes,
            idle={m for m in rosters if now - self._busy_at.get(m, -math.inf) > _IDLE_SECONDS},
            least={
                model: sum(target.pool.model.replicas.min for target in roster.targets)
                for model, roster in rosters.items()
            },
            turn=self._rules.turn,
            now=now,
        )
        # The model that has gone longest without a replica comes first.
        for model in sorted(rosters, key=lambda model: self._placed_at.get(model, -math.inf)):
            for target in rosters[model].targets:
                # Never preempt a working replica for a version that has just failed.
                pool = target.fallback if rosters[model].is_broken(target) else target.pool
                seeker = pool and self._seeker(rosters[model], target, pool, patience, now)
                if not (pool and seeker):
                    continue
                donors, gained = preemption_policy.make_room(seeker, scene)
                if donors:
                    self._open = _Handover(
                        target=target,
                        version=pool.version,
                        goal=_placed(members, pool.version) + gained,
                        failures=target.record.failures,
                        nodes=[n for n in nodes if any(n.id in donor.holds for donor in donors)],
                        until=now + self._rules.drain + _SPARE_SECONDS,
                    )
                    return [(donor, f"{model} needs its accelerators") for donor in donors]
                scene = preemption_policy.keep_place(seeker, scene)
        return []

    def _seeker(
        self, roster: Roster, target: Target, pool: Pool, patience: float, now: float
    ) -> preemption_policy.Seeker | None:
        model = pool.model
        waiting = sum(
            member.state == "waiting" and now - member.created_at > PLACING_SECONDS
            for member in (*target.members, *roster.outdated)
            if member.version == pool.version
        )
        if not waiting or model.accelerator is None:
            return None
        return preemption_policy.Seeker(
            model=model.name,
            accelerator=model.accelerator,
            waiting=waiting,
            has_work=self._demands.get(model.name, Demand()).has_work,
            is_overdue=target.record.short_for(now) >= patience,
            outdated=set(roster.outdated),
            replaceable=roster.replaceable(target),
        )


def _placed(members: Sequence[Member], version: str) -> int:
    return sum(member.is_placed for member in members if member.version == version)
