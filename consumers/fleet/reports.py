"""Describe the fleet's decisions, for `/v1/fleet`."""

from collections.abc import Mapping, Sequence

from queue_service.consumers.fleet import nodes
from queue_service.consumers.fleet.preemption import PLACING_SECONDS
from queue_service.consumers.fleet.rollout import PoolTarget, Rollout
from queue_service.consumers.fleet.state import ActorInfo
from queue_service.ledger.fleet.plans import ModelPlan, PoolPlan
from queue_service.settings.accelerators import Accelerator

_NAMED_HOLDERS = 3


class Reporter:
    """Builds each model's plan, with the reason why a pool lacks replicas."""

    def __init__(
        self,
        members: Sequence[ActorInfo],
        cluster: Sequence[nodes.Node],
        labels: Mapping[str, str],
        *,
        are_nodes_coming: bool,
        receiver: PoolTarget | None,
        now: float,
    ) -> None:
        self._members, self._cluster, self._labels = members, cluster, labels
        self._are_nodes_coming, self._receiver, self._now = are_nodes_coming, receiver, now

    def plan(self, rollout: Rollout) -> ModelPlan:
        return ModelPlan(
            pools=[self._pool(target) for target in rollout.targets],
            outdated={m.name: m.accelerators for m in rollout.outdated if m.state != "waiting"},
            rollout_error=rollout.rollout_error,
        )

    def _pool(self, target: PoolTarget) -> PoolPlan:
        model = target.pool.model
        waiting = (member for member in target.members if member.state == "waiting")
        return PoolPlan(
            accelerator=model.accelerator and str(model.accelerator),
            accelerators=model.accelerator.count if model.accelerator else 0,
            min=model.replicas.min,
            max=model.replicas.max,
            desired=target.desired,
            reason=target.reason,
            version=target.pool.version,
            replicas=[member.name for member in target.members],
            waiting={member.name: round(self._now - member.created_at, 1) for member in waiting},
            blocked_reason=self._blocked_reason(target) if target.ready < target.desired else None,
        )

    def _blocked_reason(self, target: PoolTarget) -> str | None:
        accelerator = target.pool.model.accelerator
        if target.history.error:
            return target.history.error
        if accelerator is None:
            has_node = any(nodes.matches(self._labels, node) for node in self._cluster)
            return None if has_node else "No node has the labels in the setting ray.labels."
        if target is self._receiver or target.history.short_for(self._now) < PLACING_SECONDS:
            return None
        lack = nodes.shortfall(accelerator, self._cluster)
        if lack is None and not any(member.state == "waiting" for member in target.members):
            return None
        remedy = "Add nodes, or raise the autoscaler's limit."
        if self._are_nodes_coming:
            remedy = "Ray's autoscaler is starting nodes."
        return f"{lack or self._taken(accelerator)} {remedy}"

    def _taken(self, accelerator: Accelerator) -> str:
        usable = {node.id for node in nodes.suitable(accelerator, self._cluster)}
        holders = sorted({m.model for m in self._members if not usable.isdisjoint(m.holds)})
        more = " and others" if len(holders) > _NAMED_HOLDERS else ""
        named = ", ".join(holders[:_NAMED_HOLDERS]) + more
        return (
            f"No node has the accelerator {accelerator} free: they are held by "
            f"{f'replicas of {named}' if holders else 'work outside this service'}."
        )
