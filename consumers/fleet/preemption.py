"""Preempt replicas to free accelerators for another pool, one preemption at a time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from queue_service.consumers.fleet import preemption_policy
from queue_service.consumers.fleet.nodes import Node, suitable
from queue_service.consumers.fleet.rollout import PoolTarget, Rollout
from queue_service.consumers.fleet.state import ActorInfo
from queue_service.consumers.specs import Pool
from queue_service.ledger.stats.demand import Demand
from queue_service.settings.service import WorkerSettings

PLACING_SECONDS = 2
"""The time within which Ray places whatever it has room for."""
_IDLE_SECONDS = 10
_SPARE_SECONDS = 45
"""The time that a preemption may take beyond the victims' drain."""


@dataclass(frozen=True, slots=True)
class _Preemption:
    """A preemption in progress. It is done when `goal` replicas of `version` are placed."""

    target: PoolTarget
    version: str
    """The target's version, or its fallback's."""
    goal: int
    failures: int
    nodes: Sequence[Node]
    until: float

    def is_done(self, members: Sequence[ActorInfo]) -> bool:
        has_failed = self.target.history.failures > self.failures
        return has_failed or _placed(members, self.version) >= min(self.goal, self.target.desired)


class Preemptor:
    """Starts and tracks preemptions."""

    def __init__(self, rules: WorkerSettings) -> None:
        self._rules = rules
        self._open: _Preemption | None = None
        self._busy_at: dict[str, float] = {}
        self._placed_at: dict[str, float] = {}
        self._admitted: dict[str, int] = {}
        self._demands: Mapping[str, Demand] = {}

    def observe(
        self, demands: Mapping[str, Demand], members: Sequence[ActorInfo], now: float
    ) -> None:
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
            target.history.short_since, self._open = now, None
        elif self._open.is_done(members):
            self._open = None

    @property
    def receiver(self) -> PoolTarget | None:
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
        rollouts: Mapping[str, Rollout],
        members: Sequence[ActorInfo],
        nodes: Sequence[Node],
        patience: float,
        now: float,
    ) -> list[tuple[ActorInfo, str]]:
        """Start a preemption if one is due. Return the replicas to retire, each with the reason."""
        if self._open:
            return []
        snapshot = preemption_policy.ClusterSnapshot(
            members=members,
            nodes=nodes,
            idle={m for m in rollouts if now - self._busy_at.get(m, -math.inf) > _IDLE_SECONDS},
            least={
                model: sum(target.pool.model.replicas.min for target in rollout.targets)
                for model, rollout in rollouts.items()
            },
            turn=self._rules.turn,
            now=now,
        )
        # The model that has gone longest without a replica comes first.
        for model in sorted(rollouts, key=lambda model: self._placed_at.get(model, -math.inf)):
            for target in rollouts[model].targets:
                # Never preempt a working replica for a version that has just failed.
                pool = target.fallback if rollouts[model].is_broken(target) else target.pool
                waiter = pool and self._waiter(rollouts[model], target, pool, patience, now)
                if not (pool and waiter):
                    continue
                victims, gained = preemption_policy.make_room(waiter, snapshot)
                if victims:
                    self._open = _Preemption(
                        target=target,
                        version=pool.version,
                        goal=_placed(members, pool.version) + gained,
                        failures=target.history.failures,
                        nodes=[n for n in nodes if any(n.id in victim.holds for victim in victims)],
                        until=now + self._rules.drain + _SPARE_SECONDS,
                    )
                    return [(victim, f"{model} needs its accelerators") for victim in victims]
                snapshot = preemption_policy.reserve_nodes(waiter, snapshot)
        return []

    def _waiter(
        self, rollout: Rollout, target: PoolTarget, pool: Pool, patience: float, now: float
    ) -> preemption_policy.WaitingPool | None:
        model = pool.model
        waiting = sum(
            member.state == "waiting" and now - member.created_at > PLACING_SECONDS
            for member in (*target.members, *rollout.outdated)
            if member.version == pool.version
        )
        if not waiting or model.accelerator is None:
            return None
        return preemption_policy.WaitingPool(
            model=model.name,
            accelerator=model.accelerator,
            waiting=waiting,
            has_work=self._demands.get(model.name, Demand()).has_work,
            is_overdue=target.history.short_for(now) >= patience,
            outdated=set(rollout.outdated),
            replaceable=rollout.replaceable(target),
        )


def _placed(members: Sequence[ActorInfo], version: str) -> int:
    return sum(member.is_placed for member in members if member.version == version)
