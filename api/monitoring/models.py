"""Describe each model from the ledger's counts and the plan that `workers` has stored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from queue_service.api.monitoring.diagnosis import ModelState, diagnose
from queue_service.api.monitoring.rates import rates_of, steady_arrivals, throughput_of
from queue_service.api.monitoring.schemas import FleetModel, FleetPool, FleetReplica, TenantBacklog
from queue_service.ledger.fleet.fleet import Backlog
from queue_service.ledger.fleet.plans import ModelPlan, PoolPlan
from queue_service.ledger.stats.deadlines import OpenBatch
from queue_service.ledger.stats.demand import unadmitted_lines
from queue_service.ledger.stats.history import QueueHistory
from queue_service.ledger.stats.queue_stats import FlowCounts, QueueStats
from queue_service.protocol.pauses import Pause
from queue_service.settings import ModelSettings, Settings

MAX_TENANTS = 50


@dataclass(frozen=True, slots=True, kw_only=True)
class LedgerSnapshot:
    """What the ledger holds about all models, read once for each report."""

    backlogs: list[Backlog]
    replicas: list[dict[str, Any]]
    plans: dict[str, ModelPlan]
    pauses: list[Pause]
    flows: list[FlowCounts]
    stats: dict[str, QueueStats]
    batches: list[OpenBatch]
    last_minute: QueueHistory
    last_minutes: QueueHistory
    workers_up: bool


def describe_models(settings: Settings, snapshot: LedgerSnapshot) -> list[FleetModel]:
    """Describe the configured models, and then any other that still has work or replicas."""
    with_work = (backlog.model for backlog in snapshot.backlogs)
    others = {*snapshot.plans, *with_work, *(row["model"] for row in snapshot.replicas)}
    names = dict.fromkeys([*settings.model_names, *sorted(others)])
    return [_describe(name, settings, snapshot) for name in names]


def _describe(name: str, settings: Settings, snapshot: LedgerSnapshot) -> FleetModel:
    backlogs = [backlog for backlog in snapshot.backlogs if backlog.model == name]
    rows = [row for row in snapshot.replicas if row["model"] == name]
    has_work = any(backlog.running or backlog.queued > backlog.paused for backlog in backlogs)
    waits = [backlog.oldest_wait for backlog in backlogs if backlog.oldest_wait is not None]
    plan = _plan(name, settings, snapshot, has_work=has_work)
    replicas = _replicas(rows, plan, is_planned=name in snapshot.plans)
    steps = snapshot.last_minute.of(name)
    flows = [flow for flow in snapshot.flows if flow.model == name]
    steady = steady_arrivals(
        flows, snapshot.stats.get(name, QueueStats()), snapshot.last_minutes.of(name)
    )
    target = settings.target(name)
    state = ModelState(
        name=name,
        queued=sum(backlog.queued for backlog in backlogs),
        running=sum(backlog.running for backlog in backlogs),
        paused=sum(backlog.paused for backlog in backlogs),
        retrying=sum(backlog.retrying for backlog in backlogs),
        oldest_wait=max(waits, default=None),
        unadmitted=unadmitted_lines(
            flows, [b for b in snapshot.batches if b.model == name]
        ).total(),
        throughput=throughput_of(steps, steady),
        pools=[_pool(index, plan, replicas) for index in range(len(plan.pools))],
        replicas=replicas,
        pauses=snapshot.pauses,
        workers_up=snapshot.workers_up,
        alias_of=target.name if target and target.name != name else None,
    )
    return FleetModel(
        name=name,
        **diagnose(state)._asdict(),
        queued=state.queued,
        running=state.running,
        paused=state.paused,
        retrying=state.retrying,
        oldest_wait_seconds=rounded(state.oldest_wait),
        eta_seconds=rounded(state.eta) if state.runnable and state.count("ready") else None,
        rates=rates_of(steps),
        tenants=[_tenant(backlog) for backlog in backlogs[:MAX_TENANTS]],
        desired_replicas=state.desired,
        replicas=replicas,
        pools=state.pools,
        rollout_error=plan.rollout_error,
    )


def rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 3)


def _plan(name: str, settings: Settings, snapshot: LedgerSnapshot, *, has_work: bool) -> ModelPlan:
    """The leader's plan. This process's settings are used only if no leader has stored one."""
    if snapshot.plans:
        return snapshot.plans.get(name) or ModelPlan()
    return ModelPlan(pools=[_minimum_plan(pool, has_work) for pool in settings.pools(name)])


def _minimum_plan(pool: ModelSettings, has_work: bool) -> PoolPlan:
    least, most = pool.replicas.min, pool.replicas.max
    return PoolPlan(
        accelerator=str(pool.accelerator) if pool.accelerator else None,
        accelerators=pool.accelerator.count if pool.accelerator else 0,
        min=least,
        max=most,
        desired=min(max(least, int(has_work)), most),
        reason="The minimum, since no `workers` process has made a plan.",
        version="",
    )


def _replicas(
    rows: Sequence[Mapping[str, Any]], plan: ModelPlan, *, is_planned: bool
) -> list[FleetReplica]:
    pool_of = {name: index for index, pool in enumerate(plan.pools) for name in pool.replicas}
    # With no plan, the replicas of a model with one pool must belong to that pool.
    otherwise = 0 if len(plan.pools) == 1 and not is_planned else None
    found = [_running(row, plan, pool_of.get(row["name"], otherwise)) for row in rows]
    placed = {replica.name for replica in found}
    for index, pool in enumerate(plan.pools):
        for name in sorted({*pool.replicas, *pool.waiting} - placed):
            found.append(_not_running(name, index, pool))
    return found


def _running(row: Mapping[str, Any], plan: ModelPlan, index: int | None) -> FleetReplica:
    held = plan.outdated.get(row["name"], 0) if index is None else plan.pools[index].accelerators
    return FleetReplica(
        **{key: value for key, value in row.items() if key != "model"},
        pool=index,
        outdated=row["name"] in plan.outdated,
        accelerators=held,
        waiting_seconds=None,
    )


def _not_running(name: str, index: int, pool: PoolPlan) -> FleetReplica:
    """A planned replica that is not in the ledger: it waits for a node, or has just got one."""
    is_waiting = name in pool.waiting
    return FleetReplica(
        name=name,
        state="waiting" if is_waiting else "starting",
        host=None,
        pid=None,
        in_flight=0,
        revision=None,
        error=None,
        pool=index,
        outdated=False,
        accelerators=0 if is_waiting else pool.accelerators,
        waiting_seconds=rounded(pool.waiting.get(name)),
    )


def _pool(index: int, plan: ModelPlan, replicas: Sequence[FleetReplica]) -> FleetPool:
    planned = plan.pools[index].model_dump(include=set(FleetPool.model_fields))
    return FleetPool(**planned, ready=sum(r.pool == index and r.state == "ready" for r in replicas))


def _tenant(backlog: Backlog) -> TenantBacklog:
    return TenantBacklog(
        tenant=backlog.tenant,
        queued=backlog.queued,
        running=backlog.running,
        paused=backlog.paused,
        oldest_wait_seconds=rounded(backlog.oldest_wait),
    )
