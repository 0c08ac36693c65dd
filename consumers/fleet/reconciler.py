"""The fleet's reconcile loop: observe the actors, decide, and act."""

import time
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from queue_service.consumers import specs
from queue_service.consumers.fleet import nodes
from queue_service.consumers.fleet.preemption import Preemptor
from queue_service.consumers.fleet.registry import ActorRegistry
from queue_service.consumers.fleet.reports import Reporter
from queue_service.consumers.fleet.rollout import PoolTarget, Rollout
from queue_service.consumers.fleet.scaling.pools import PoolStatus
from queue_service.consumers.fleet.scaling.scaler import Scaler
from queue_service.consumers.fleet.state import count
from queue_service.ledger.fleet.plans import ModelPlan
from queue_service.ledger.stats.demand import Demand
from queue_service.settings import Settings

_STARTS_PER_ROUND = 32
_AUTOSCALER_SECONDS = 15
"""The time within which an autoscaler would have begun to start a node."""


class Reconciler:
    """Reconciles actors with demand. Its methods block on Ray, so they run serially in a thread."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._targets: list[PoolTarget] = []
        self._registry = ActorRegistry(settings)
        self._scaler = Scaler(settings.models)
        self._preemptor = Preemptor(settings.workers)
        self.apply(settings)

    def apply(self, settings: Settings) -> None:
        """Take new settings. The next rounds replace only the actors that they affect."""
        self._settings = self._registry.settings = settings
        self._service_specs = {spec.name: spec for spec in specs.service_specs(settings)}
        known, pools = {t.pool.version: t for t in self._targets}, specs.pools(settings)
        if known.keys() != {pool.version for pool in pools}:
            self._preemptor = Preemptor(settings.workers)
        self._targets = [known.get(pool.version) or PoolTarget(pool) for pool in pools]
        self._rollouts: dict[str, Rollout] = defaultdict(Rollout)
        for target, pool in zip(self._targets, pools, strict=True):
            target.pool = pool
            self._rollouts[pool.model.name].targets.append(target)
        self._scaler.apply(settings.models)

    def reconcile(self, demands: Mapping[str, Demand]) -> dict[str, ModelPlan] | None:
        """Run one round. Return the plans, or None until all adopted actors have answered."""
        self._registry.refresh()
        self._reconcile_services()
        plans = (
            self._reconcile_replicas(demands, time.monotonic()) if self._registry.is_known else None
        )
        self._registry.place()
        return plans

    def ping(self, idle_seconds: float) -> "list[Future[Any]]":
        """Ask the actors for the statuses that the next round reads.

        If the fleet is at its desired size and all is well, they reply only after `idle_seconds`.
        The replies are then returned, and no round is needed until they are in or one has failed.
        """
        is_sized = all(target.ready == target.desired for target in self._targets)
        return self._registry.ping(idle_seconds if is_sized else 0)

    def drain_all(self) -> bool:
        """Run one round of draining all actors. Return whether any remain."""
        self._registry.refresh()
        for member in self._registry.members:
            self._registry.retire(member, "`workers` is stopping")
        return bool(self._registry.members)

    def stand_down(self) -> None:
        self._registry.stand_down()
        self._scaler = Scaler(self._settings.models)

    def _reconcile_services(self) -> None:
        for member in (member for member in self._registry.members if not member.model):
            if member.has_crashed or member.name not in self._service_specs:
                self._registry.retire(member, member.error or "the settings have changed")
        for spec in self._service_specs.values():
            self._registry.start(spec)

    def _reconcile_replicas(
        self, demands: Mapping[str, Demand], now: float
    ) -> dict[str, ModelPlan]:
        self._sort_members()
        is_short = any(target.history.short_since is not None for target in self._targets)
        are_nodes_coming = is_short and nodes.are_nodes_coming()
        patience = self._settings.workers.patience
        if not are_nodes_coming:
            patience = min(patience, _AUTOSCALER_SECONDS)
        self._scale(demands, patience, now)
        self._preempt(demands, patience, now)
        self._move()
        self._sort_members()
        reporter = Reporter(
            self._registry.members,
            self._registry.nodes,
            self._settings.ray.labels,
            are_nodes_coming=are_nodes_coming,
            receiver=self._preemptor.receiver,
            now=now,
        )
        return {model: reporter.plan(rollout) for model, rollout in self._rollouts.items()}

    def _sort_members(self) -> None:
        by_version = {target.pool.version: target for target in self._targets}
        for target in self._targets:
            target.members = []
        for model, rollout in list(self._rollouts.items()):
            rollout.outdated = []
            if not rollout.targets:
                del self._rollouts[model]
        for member in (m for m in self._registry.members if m.model and m.state != "draining"):
            if member.version in by_version:
                # A replica that another `workers` left waiting has no actor to report its pool.
                member.pool = by_version[member.version].pool
                by_version[member.version].members.append(member)
            else:
                self._rollouts[member.model].outdated.append(member)

    def _scale(self, demands: Mapping[str, Demand], patience: float, now: float) -> None:
        for target in self._targets:
            history = target.history
            target.is_stuck = history.error is not None or history.short_for(now) >= patience
        statuses = [self._pool_status(target) for target in self._targets]
        decisions = self._scaler.decide(demands, statuses, now)
        for target, decision in zip(self._targets, decisions, strict=True):
            target.desired, target.reason = decision.count, decision.reason
            target.history.observe(target.members, target.desired, now)
            rollout = self._rollouts[target.pool.model.name]
            old = rollout.replaced_by(target) if rollout.is_broken(target) else []
            target.history.observe_room(target.members + old, target.desired, now)

    def _pool_status(self, target: PoolTarget) -> PoolStatus:
        old = self._rollouts[target.pool.model.name].replaced_by(target)
        # A replica without an accelerator retries forever, so its load time may include failures.
        loaded = (member for member in target.members if member.holds and member.state == "ready")
        newest = max(loaded, key=lambda member: member.ready_at or 0, default=None)
        return PoolStatus(
            existing=max(len(target.members), target.ready + len(old)),
            ready=target.ready + count(old, "ready"),
            is_stuck=target.is_stuck,
            loading_seconds=newest.loading_seconds if newest else None,
        )

    def _preempt(self, demands: Mapping[str, Demand], patience: float, now: float) -> None:
        registry, preemptor = self._registry, self._preemptor
        preemptor.observe(demands, registry.members, now)
        for victim, cause in preemptor.begin(
            self._rollouts, registry.members, registry.nodes, patience, now
        ):
            registry.retire(victim, cause)
        for member in registry.members:
            if member.state == "waiting" and preemptor.holds_back(member.pool):
                registry.retire(member, "accelerators are being freed for another pool")
        self._sort_members()

    def _move(self) -> None:
        for rollout in self._rollouts.values():
            moves = rollout.moves()
            for member in moves.retire:
                cause = member.error if member.gives_up else None
                self._registry.retire(member, cause or "it is no longer wanted")
            is_on_trial = any(target.fallback for target in rollout.targets)
            for pool in moves.start[:_STARTS_PER_ROUND]:
                if not self._preemptor.holds_back(pool):
                    self._registry.start_replica(pool, is_on_trial=is_on_trial)
