"""The fleet's reconcile loop: observe the actors, decide, and act."""

import time
from collections import defaultdict
from collections.abc import Mapping

from queue_service.consumers.fleet import nodes, specs
from queue_service.consumers.fleet.preemption import Handovers
from queue_service.consumers.fleet.registry import Crew
from queue_service.consumers.fleet.reports import Reporter
from queue_service.consumers.fleet.rollout import Roster, Target
from queue_service.consumers.fleet.scaling.scaler import Scaler, Standing
from queue_service.consumers.fleet.state import count
from queue_service.ledger.fleet.plans import ModelPlan
from queue_service.ledger.stats.demand import Demand
from queue_service.settings import Settings

_STARTS_A_ROUND = 32
_AUTOSCALER_SECONDS = 15
"""The time within which an autoscaler would have begun to start a node."""


class Fleet:
    """Reconciles actors with demand. Its methods block on Ray, so they run serially in a thread."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._staff = {post.name: post for post in specs.staff(settings)}
        self._targets = [Target(pool) for pool in specs.pools(settings)]
        self._rosters: dict[str, Roster] = defaultdict(Roster)
        for target in self._targets:
            self._rosters[target.pool.model.name].targets.append(target)
        self._crew = Crew(settings)
        self._scaler = Scaler(settings.models)
        self._handovers = Handovers(settings.workers)

    def reconcile(self, demands: Mapping[str, Demand]) -> dict[str, ModelPlan] | None:
        """Run one round, and return the plans. Return None until all adopted actors have answered."""
        self._crew.look()
        self._keep_staff()
        plans = self._keep_replicas(demands, time.monotonic()) if self._crew.is_known else None
        self._crew.place()
        return plans

    def dismiss(self) -> bool:
        """Run one round of draining all actors. Return whether any remain."""
        self._crew.look()
        for member in self._crew.members:
            self._crew.retire(member, "`workers` is stopping")
        return bool(self._crew.members)

    def stand_down(self) -> None:
        self._crew.stand_down()
        self._scaler = Scaler(self._settings.models)

    def _keep_staff(self) -> None:
        for member in (member for member in self._crew.members if not member.model):
            if member.has_crashed or member.name not in self._staff:
                self._crew.retire(member, member.error or "the settings have changed")
        for post in self._staff.values():
            self._crew.start(post)

    def _keep_replicas(self, demands: Mapping[str, Demand], now: float) -> dict[str, ModelPlan]:
        self._sort_members()
        is_short = any(target.record.short_since is not None for target in self._targets)
        are_nodes_coming = is_short and nodes.are_nodes_coming()
        patience = self._settings.workers.patience
        if not are_nodes_coming:
            patience = min(patience, _AUTOSCALER_SECONDS)
        self._scale(demands, patience, now)
        self._hand_over(demands, patience, now)
        self._move()
        self._sort_members()
        reporter = Reporter(
            self._crew.members,
            self._crew.nodes,
            self._settings.ray.labels,
            are_nodes_coming=are_nodes_coming,
            receiver=self._handovers.receiver,
            now=now,
        )
        return {model: reporter.plan(roster) for model, roster in self._rosters.items()}

    def _sort_members(self) -> None:
        by_version = {target.pool.version: target for target in self._targets}
        for target in self._targets:
            target.members = []
        for model, roster in list(self._rosters.items()):
            roster.outdated = []
            if not roster.targets:
                del self._rosters[model]
        for member in (m for m in self._crew.members if m.model and m.state != "draining"):
            if member.version in by_version:
                # A replica that another `workers` left waiting has no actor to report its pool.
                member.pool = by_version[member.version].pool
                by_version[member.version].members.append(member)
            else:
                self._rosters[member.model].outdated.append(member)

    def _scale(self, demands: Mapping[str, Demand], patience: float, now: float) -> None:
        for target in self._targets:
            record = target.record
            target.is_stuck = record.error is not None or record.short_for(now) >= patience
        standings = [self._standing(target) for target in self._targets]
        decisions = self._scaler.decide(demands, standings, now)
        for target, decision in zip(self._targets, decisions, strict=True):
            target.desired, target.reason = decision.count, decision.reason
            target.record.observe(target.members, target.desired, now)
            roster = self._rosters[target.pool.model.name]
            old = roster.replaced_by(target) if roster.is_broken(target) else []
            target.record.observe_room(target.members + old, target.desired, now)

    def _standing(self, target: Target) -> Standing:
        old = self._rosters[target.pool.model.name].replaced_by(target)
        # A replica without an accelerator retries forever, so its load time may include failures.
        loaded = (member for member in target.members if member.holds and member.state == "ready")
        newest = max(loaded, key=lambda member: member.ready_at or 0, default=None)
        return Standing(
            existing=max(len(target.members), target.ready + len(old)),
            ready=target.ready + count(old, "ready"),
            is_stuck=target.is_stuck,
            loading_seconds=newest.loading_seconds if newest else None,
        )

    def _hand_over(self, demands: Mapping[str, Demand], patience: float, now: float) -> None:
        crew, handovers = self._crew, self._handovers
        handovers.observe(demands, crew.members, now)
        for donor, cause in handovers.begin(self._rosters, crew.members, crew.nodes, patience, now):
            crew.retire(donor, cause)
        for member in crew.members:
            if member.state == "waiting" and handovers.holds_back(member.pool):
                crew.retire(member, "another pool is first in line")
        self._sort_members()

    def _move(self) -> None:
        for roster in self._rosters.values():
            moves = roster.moves()
            for member in moves.retire:
                cause = member.error if member.gives_up else None
                self._crew.retire(member, cause or "it is no longer wanted")
            is_on_trial = any(target.fallback for target in roster.targets)
            for pool in moves.start[:_STARTS_A_ROUND]:
                if not self._handovers.holds_back(pool):
                    self._crew.start_replica(pool, is_on_trial=is_on_trial)
