"""Explain the state of a model's queue. The first cause that applies is the one reported."""

import shlex
from dataclasses import dataclass
from typing import NamedTuple

from queue_service.api.monitoring.rates import Pace
from queue_service.api.monitoring.schemas import Condition, FleetPool, FleetReplica
from queue_service.base import wording
from queue_service.protocol.pauses import Pause

STALL_SECONDS = 30
_RETRY_SECONDS = 5
"""Waiting retries are not reported if the fleet could finish them within this time."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Case:
    """Everything about one model that a diagnosis needs."""

    name: str
    queued: int
    running: int
    paused: int
    retrying: int
    unadmitted: int = 0
    """Lines of its open batches that are not in the queue yet."""
    oldest_wait: float | None
    pace: Pace
    pools: list[FleetPool]
    replicas: list[FleetReplica]
    pauses: list[Pause]
    workers_up: bool

    @property
    def runnable(self) -> int:
        return self.queued - self.paused

    @property
    def eta(self) -> float | None:
        return self.pace.seconds_to_clear(self.runnable + self.running + self.unadmitted)

    @property
    def desired(self) -> int:
        return sum(pool.desired for pool in self.pools)

    @property
    def most(self) -> int:
        return sum(pool.max for pool in self.pools)

    def count(self, state: str) -> int:
        return sum(replica.state == state for replica in self.replicas)


class Diagnosis(NamedTuple):
    """A model's condition, with a sentence that explains it."""

    condition: Condition
    explanation: str
    blocked_reason: str | None = None


def diagnose(case: Case) -> Diagnosis:
    return _paused(case) or (_served(case) if case.count("ready") else _unserved(case))


def _blocked(condition: Condition, reason: str) -> Diagnosis:
    return Diagnosis(condition, reason, reason)


def _paused(case: Case) -> Diagnosis | None:
    for pause in case.pauses:
        if pause.model in (None, case.name) and not (pause.tenant or pause.source or pause.batch):
            names = f"--model {shlex.quote(case.name)}" if pause.model else "--all"
            reason = f"The model is paused. `queue-service resume {names}` lifts the pause."
            return _blocked("paused", reason)
    if case.paused and not (case.runnable or case.running):
        reason = "All of its unfinished requests are paused."
        return Diagnosis("paused", f"{reason} `queue-service pauses` says by what.", reason)
    return None


def _unserved(case: Case) -> Diagnosis:
    """Diagnose a model that has no ready replica."""
    if not (case.runnable or case.desired):
        if case.running:
            return Diagnosis("working", "Nothing is queued, and its last replicas are draining.")
        return Diagnosis("idle", "Nothing is queued, so it has no replica.")
    if not case.pools:
        reason = (
            "The settings have no such model. Its requests wait until they do: put it back, or "
            f"else `queue-service cancel --model {shlex.quote(case.name)}` as each tenant."
        )
        return _blocked("no_model", reason)
    if not case.most:
        return _blocked("no_replicas", "The settings ask for no replicas. Raise replicas.max.")
    return _failing(case) or _unplaced(case) or _coming(case)


def _failing(case: Case) -> Diagnosis | None:
    for replica in case.replicas:
        if replica.state == "failed" and replica.error:
            told = f"Its engine can't start, and is tried again until it does: {replica.error}"
            return Diagnosis("start_failed", told, replica.error)
    return None


def _unplaced(case: Case) -> Diagnosis | None:
    for place, pool in enumerate(case.pools):
        if pool.blocked_reason:
            lacks_node = any(r.pool == place and r.state == "waiting" for r in case.replicas)
            return _blocked("no_accelerator" if lacks_node else "start_failed", pool.blocked_reason)
    return None


def _coming(case: Case) -> Diagnosis:
    for replica in case.replicas:
        if replica.state == "starting" and replica.error:
            told = f"Its engine was lost, and is starting again: {replica.error}"
            return Diagnosis("starting", told, replica.error)
        if replica.state == "starting":
            reason = f"No replica is ready yet: {replica.name} is starting its engine."
            return _blocked("starting", reason)
    if not case.workers_up:
        needs = ", with a free accelerator" if any(p.accelerator for p in case.pools) else ""
        reason = f"No replica is running. It needs `queue-service workers`{needs}, and none leads."
        return _blocked("no_workers", reason)
    wanted = next((p.accelerator for p in case.pools if p.desired and p.accelerator), None)
    place = f"a node with its accelerator, {wanted}" if wanted else "a node"
    return _blocked("starting", f"No replica is ready yet: one is being given {place}.")


def _served(case: Case) -> Diagnosis:
    """Diagnose a model that has a ready replica."""
    shortage = _unplaced(case)
    if not case.runnable:
        condition: Condition = "working" if case.running else "idle"
        told = "Nothing waits but what is paused." if case.paused else "Nothing waits."
        return Diagnosis(condition, told, shortage and shortage.blocked_reason)
    if case.retrying > case.running + case.pace.ending * _RETRY_SECONDS:
        reason = (
            f"Attempts are failing, with {case.retrying:,} waiting to be tried again. "
            "The log of `queue-service workers` has the engine's errors."
        )
        return _blocked("retrying", reason)
    if not (case.running or case.pace.ending) and (case.oldest_wait or 0) > STALL_SECONDS:
        reason = (
            "Replicas are ready, but take no work. The log of `queue-service workers` says "
            "whether the engine turns it away, or Postgres is out of their reach."
        )
        return _blocked("stalled", reason)
    if shortage and case.count("ready") < case.desired:
        has = f"It has {case.count('ready')} of {case.desired} replicas."
        return shortage._replace(explanation=f"{_trend(case)} {has} {shortage.explanation}")
    # Outdated replicas may stand in for a pool that is short.
    found = _capacity(case)
    return found._replace(blocked_reason=shortage.blocked_reason) if shortage else found


def _capacity(case: Case) -> Diagnosis:
    ready, trend = case.count("ready"), _trend(case)
    is_coming = case.workers_up or case.count("starting")
    if ready < case.desired and is_coming:
        return Diagnosis("scaling_up", f"{trend} It has {ready} of {case.desired} replicas so far.")
    if not case.pace.is_losing:
        return Diagnosis("working", trend)
    if ready >= case.most:
        advice = f"It is at its replicas.max of {case.most}: raise that, add a pool, or send less."
        return Diagnosis("overloaded", f"{trend} {advice}")
    if not case.workers_up:
        return _blocked("no_workers", f"{trend} To add replicas, start `queue-service workers`.")
    return Diagnosis("scaling_up", f"{trend} It has {ready} replicas, and may grow to {case.most}.")


def _trend(case: Case) -> str:
    pace = case.pace
    arriving, ending = wording.rate(pace.arriving), wording.rate(pace.ending)
    flow = f"{arriving} requests a second keep arriving, and {ending} end"
    if not pace.arriving:
        flow = f"{ending} requests a second end"
    if pace.is_losing:
        return f"Replicas fall behind: {flow}."
    if (eta := case.eta) is not None:
        # A steady load that has just begun looks the same as a burst.
        lead = "The backlog shrinks, and" if pace.arriving else "If no more arrive, the backlog"
        told = f"{lead} will be gone in about {wording.duration(eta)}: {flow}."
        coming = f" That includes {case.unadmitted:,} lines of batches that are not queued yet."
        return told + coming if case.unadmitted else told
    if pace.ending:
        return f"The backlog holds steady: {flow}."
    return "Replicas are at work, and no rate has been measured yet."
