"""Explain the state of a model's queue. The first cause that applies is the one reported."""

import shlex
from dataclasses import dataclass
from typing import NamedTuple

from queue_service.api.monitoring.rates import Throughput
from queue_service.api.monitoring.schemas import Condition, FleetPool, FleetReplica
from queue_service.base import wording
from queue_service.protocol.pauses import Pause

STALL_SECONDS = 30
_RETRY_SECONDS = 5
"""Waiting retries are not reported if the fleet could finish them within this time."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelState:
    """Everything about one model that a diagnosis needs."""

    name: str
    queued: int
    running: int
    paused: int
    retrying: int
    unadmitted: int = 0
    """Lines of its open batches that are not in the queue yet."""
    oldest_wait: float | None
    throughput: Throughput
    pools: list[FleetPool]
    replicas: list[FleetReplica]
    pauses: list[Pause]
    workers_up: bool
    alias_of: str | None = None
    """The model that has taken its name as an alias, as after a renaming."""

    @property
    def runnable(self) -> int:
        return self.queued - self.paused

    @property
    def eta(self) -> float | None:
        return self.throughput.seconds_to_clear(self.runnable + self.running + self.unadmitted)

    @property
    def desired(self) -> int:
        return sum(pool.desired for pool in self.pools)

    @property
    def max_replicas(self) -> int:
        return sum(pool.max for pool in self.pools)

    def count(self, state: str) -> int:
        return sum(replica.state == state for replica in self.replicas)


class Diagnosis(NamedTuple):
    """A model's condition, with a sentence that explains it."""

    condition: Condition
    explanation: str
    blocked_reason: str | None = None


def diagnose(model: ModelState) -> Diagnosis:
    return _paused(model) or (_served(model) if model.count("ready") else _unserved(model))


def _blocked(condition: Condition, reason: str) -> Diagnosis:
    return Diagnosis(condition, reason, reason)


def _paused(model: ModelState) -> Diagnosis | None:
    for pause in model.pauses:
        if pause.model in (None, model.name) and not (pause.tenant or pause.source or pause.batch):
            names = f"--model {shlex.quote(model.name)}" if pause.model else "--all"
            reason = f"The model is paused. `queue-service resume {names}` resumes it."
            return _blocked("paused", reason)
    if model.paused and not (model.runnable or model.running):
        if not model.pauses:
            reason = "All of its unfinished requests are of tenants that have spent their budgets."
            return Diagnosis("paused", f"{reason} `queue-service tenants` lists them.", reason)
        reason = "All of its unfinished requests are paused."
        return Diagnosis("paused", f"{reason} `queue-service pauses` lists the pauses.", reason)
    return None


def _unserved(model: ModelState) -> Diagnosis:
    """Diagnose a model that has no ready replica."""
    if not (model.runnable or model.desired):
        if model.running:
            return Diagnosis("working", "Nothing is queued, and its last replicas are draining.")
        return Diagnosis("idle", "Nothing is queued, so it has no replica.")
    if model.alias_of and not model.pools:
        reason = (
            f"Its name is now an alias of {model.alias_of!r}, also in `cancel --model`, and the "
            "requests from before wait. Make it a model again until they have ended."
        )
        return _blocked("no_model", reason)
    if not model.pools:
        reason = (
            "The settings have no such model, so its requests wait. Add it back, or "
            f"run `queue-service cancel --model {shlex.quote(model.name)} --tenant TENANT`."
        )
        return _blocked("no_model", reason)
    if not model.max_replicas:
        return _blocked("no_replicas", "The settings ask for no replicas. Raise replicas.max.")
    return _failing(model) or _unplaced(model) or _starting(model)


def _failing(model: ModelState) -> Diagnosis | None:
    for replica in model.replicas:
        if replica.state == "failed" and replica.error:
            message = f"Its engine can't start, and is being retried: {replica.error}"
            return Diagnosis("start_failed", message, replica.error)
    return None


def _unplaced(model: ModelState) -> Diagnosis | None:
    for index, pool in enumerate(model.pools):
        if pool.blocked_reason:
            lacks_node = any(r.pool == index and r.state == "waiting" for r in model.replicas)
            return _blocked("no_accelerator" if lacks_node else "start_failed", pool.blocked_reason)
    return None


def _starting(model: ModelState) -> Diagnosis:
    for replica in model.replicas:
        if replica.state == "starting" and replica.error:
            message = f"Its engine was lost, and is starting again: {replica.error}"
            return Diagnosis("starting", message, replica.error)
        if replica.state == "starting":
            reason = f"No replica is ready yet: {replica.name} is starting its engine."
            return _blocked("starting", reason)
    if not model.workers_up:
        needs = ", with a free accelerator" if any(p.accelerator for p in model.pools) else ""
        reason = f"No replica is running. Start `queue-service workers`{needs}."
        return _blocked("no_workers", reason)
    wanted = next((p.accelerator for p in model.pools if p.desired and p.accelerator), None)
    target = f"a node with its accelerator, {wanted}" if wanted else "a node"
    return _blocked("starting", f"No replica is ready yet: one is being given {target}.")


def _served(model: ModelState) -> Diagnosis:
    """Diagnose a model that has a ready replica."""
    shortage = _unplaced(model)
    if not model.runnable:
        condition: Condition = "working" if model.running else "idle"
        message = "Only paused requests are waiting." if model.paused else "Nothing waits."
        return Diagnosis(condition, message, shortage and shortage.blocked_reason)
    if model.retrying > model.running + model.throughput.ending * _RETRY_SECONDS:
        reason = (
            f"Attempts are failing, with {model.retrying:,} waiting to be tried again. "
            "The log of `queue-service workers` has the engine's errors."
        )
        return _blocked("retrying", reason)
    if not (model.running or model.throughput.ending) and (model.oldest_wait or 0) > STALL_SECONDS:
        reason = (
            "Replicas are ready, but take no work. The log of `queue-service workers` says "
            "whether the engine refuses it, or they can't reach Postgres."
        )
        return _blocked("stalled", reason)
    if shortage and model.count("ready") < model.desired:
        has = f"It has {model.count('ready')} of {model.desired} replicas."
        return shortage._replace(explanation=f"{_trend(model)} {has} {shortage.explanation}")
    # Outdated replicas may stand in for a pool that is short.
    found = _capacity(model)
    return found._replace(blocked_reason=shortage.blocked_reason) if shortage else found


def _capacity(model: ModelState) -> Diagnosis:
    ready, trend = model.count("ready"), _trend(model)
    is_coming = model.workers_up or model.count("starting")
    if ready < model.desired and is_coming:
        return Diagnosis(
            "scaling_up", f"{trend} It has {ready} of {model.desired} replicas so far."
        )
    if not model.throughput.is_falling_behind:
        return Diagnosis("working", trend)
    if ready >= model.max_replicas:
        limit = model.max_replicas
        advice = f"It is at its replicas.max of {limit}: raise that, add a pool, or send less."
        return Diagnosis("overloaded", f"{trend} {advice}")
    if not model.workers_up:
        return _blocked("no_workers", f"{trend} To add replicas, start `queue-service workers`.")
    return Diagnosis(
        "scaling_up", f"{trend} It has {ready} replicas, and may grow to {model.max_replicas}."
    )


def _trend(model: ModelState) -> str:
    throughput = model.throughput
    arriving, ending = wording.rate(throughput.arriving), wording.rate(throughput.ending)
    flow = f"{arriving} requests a second keep arriving, and {ending} end"
    if not throughput.arriving:
        flow = f"{ending} requests a second end"
    if throughput.is_falling_behind:
        return f"Replicas fall behind: {flow}."
    if (eta := model.eta) is not None:
        # A steady load that has just begun looks the same as a burst.
        lead = (
            "The backlog shrinks, and" if throughput.arriving else "If no more arrive, the backlog"
        )
        message = f"{lead} will be gone in about {wording.duration(eta)}: {flow}."
        coming = f" That includes {model.unadmitted:,} lines of batches that are not queued yet."
        return message + coming if model.unadmitted else message
    if throughput.ending:
        return f"The backlog holds steady: {flow}."
    return "Replicas are running requests, and no rate has been measured yet."
