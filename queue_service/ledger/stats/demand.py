"""Each model's demand for replicas. The cost depends on the number of flows, not their length."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from queue_service.ledger.db.database import Database
from queue_service.ledger.stats import deadlines, queue_stats
from queue_service.ledger.stats.deadlines import Expiry, OpenBatch
from queue_service.ledger.stats.queue_stats import FlowCounts, QueueStats
from queue_service.scheduling import forecast
from queue_service.settings import Settings

SAMPLED_FLOWS = 200
"""Request deadlines are sampled in this many of the longest flows."""
_SAMPLE_SECONDS = 2
_FEW_ROWS, _ROWS_A_SECOND, _LONGEST_REUSE_SECONDS = 500, 1000, 10
"""A result with many flows and deadlines is cached, for a time in proportion to its cost."""


@dataclass(frozen=True, slots=True)
class Deadline:
    """An amount of work that is due in `seconds`."""

    seconds: float
    tokens: float
    """The tokens to process by then, including all work that is scheduled first."""
    is_batch: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Demand:
    """One model's backlog, rates and deadlines: the input to scaling."""

    queued: int = 0
    """Requests that a replica could claim now."""
    running: int = 0
    retrying: int = 0
    """Requests that wait to retry. They need a replica, but more replicas would not help."""
    unadmitted: int = 0
    """Lines of open batches that are not in the queue yet."""
    tokens: float = 0
    """The estimated tokens of the queued and unadmitted requests."""
    arrivals: float = 0
    """The steady arrival rate, in tokens per second."""
    speed: float | None = None
    """One replica's tokens per second, averaged over those that were ready at the time."""
    size: float = 1
    """The tokens of an average request."""
    deadlines: tuple[Deadline, ...] = ()
    admitted: int = 0
    """A running total, which reveals requests that arrived and ended between two readings."""

    @property
    def backlog(self) -> int:
        return self.queued + self.unadmitted

    @property
    def has_work(self) -> bool:
        return bool(self.backlog or self.running or self.retrying)


@dataclass(slots=True)
class _CachedDemand:
    demands: dict[str, Demand]
    good_until: float
    expiries: list[Expiry]
    sampled_at: float


_cache: WeakKeyDictionary[Database, _CachedDemand] = WeakKeyDictionary()


async def read(database: Database, settings: Settings) -> dict[str, Demand]:
    """Return each model's demand. Models without recent requests are left out."""
    now, last = time.monotonic(), _cache.get(database)
    if last and now < last.good_until:
        return dict(last.demands)
    flow_counts = queue_stats.with_removed_adapters_paused(
        await queue_stats.read_flow_counts(database), settings.base_models
    )
    # More replicas would not admit the lines that wait for a rate, so only the queued ones count.
    batches = [
        replace(batch, is_loaded=True) if settings.tenant(batch.tenant).rate else batch
        for batch in await deadlines.open_batches(database)
    ]
    if last and now - last.sampled_at < _SAMPLE_SECONDS:
        expiries, sampled_at = last.expiries, last.sampled_at
    else:
        expiries, sampled_at = await deadlines.sample(database, _longest(flow_counts)), now
    aged = [replace(e, seconds=e.seconds - (now - sampled_at)) for e in expiries]
    by_model: dict[str, list[FlowCounts]] = {batch.model: [] for batch in batches if batch.model}
    for counts in flow_counts:
        by_model.setdefault(counts.model, []).append(counts)
    figures = await queue_stats.read_many(database, by_model.keys())
    demands = {
        model: compute_demand(
            its, figures[model], [b for b in batches if b.model in (model, None)], aged
        )
        for model, its in by_model.items()
    }
    rows = len(flow_counts) + len(batches) + len(expiries)
    good_until = now + min((rows - _FEW_ROWS) / _ROWS_A_SECOND, _LONGEST_REUSE_SECONDS)
    _cache[database] = _CachedDemand(demands, good_until, expiries, sampled_at)
    return dict(demands)


def _longest(flow_counts: Sequence[FlowCounts]) -> list[int]:
    waiting = [counts for counts in flow_counts if counts.has_ready and not counts.is_paused]
    return [counts.id for counts in sorted(waiting, key=lambda t: -t.queued)[:SAMPLED_FLOWS]]


def compute_demand(
    flow_counts: Sequence[FlowCounts],
    stats: QueueStats,
    batches: Sequence[OpenBatch],
    expiries: Sequence[Expiry],
) -> Demand:
    """Compute one model's demand. The flow of a batch that is not in `batches` can't run."""
    size = stats.size.value or 1
    may_run = {"", *(batch.id for batch in batches)}
    live = [counts for counts in flow_counts if counts.batch_id in may_run and not counts.is_paused]
    unadmitted = unadmitted_lines(flow_counts, batches)
    flows = {counts.id: _flow(counts, stats, size) for counts in live}
    queued = sum(flow.backlog for flow in flows.values())
    of_batches: dict[str, list[forecast.FlowLoad]] = defaultdict(list)
    for counts in live:
        if counts.batch_id:
            flow = flows[counts.id]
            coming = 0 if of_batches[counts.batch_id] else unadmitted[counts.batch_id]
            flows[counts.id] = replace(flow, backlog=flow.backlog + coming)
            of_batches[counts.batch_id].append(flows[counts.id])
    for n, batch in enumerate(batches):
        if unadmitted[batch.id] and not of_batches[batch.id]:
            flows[-1 - n] = forecast.FlowLoad(
                tenant=batch.tenant,
                priority=batch.priority,
                size=size,
                backlog=unadmitted[batch.id],
            )
            of_batches[batch.id].append(flows[-1 - n])
    due = [(flows[e.flow], e.ahead, e.seconds, False) for e in expiries if e.flow in flows]
    due += [(flow, flow.backlog, b.seconds, True) for b in batches for flow in of_batches[b.id]]
    held = {counts.name for counts in flow_counts if counts.is_paused}
    coming_in = (flow for name, flow in stats.flows.items() if name not in held)
    return Demand(
        queued=queued,
        running=sum(counts.running for counts in flow_counts),
        retrying=sum(counts.queued for counts in live) - queued,
        unadmitted=unadmitted.total(),
        tokens=sum(flow.backlog * flow.size for flow in flows.values()),
        arrivals=sum(flow.arrivals * (flow.size.value or size) for flow in coming_in),
        speed=stats.speed.value if stats.has_speed else None,
        size=size,
        deadlines=_deadlines(list(flows.values()), due),
        admitted=sum(counts.admitted for counts in live),
    )


def unadmitted_lines(
    flow_counts: Sequence[FlowCounts], batches: Sequence[OpenBatch]
) -> Counter[str]:
    lines = Counter({b.id: b.lines for b in batches if b.model and not b.is_loaded})
    for counts in flow_counts:
        lines[counts.batch_id] -= counts.unfinished
    return +lines


def _flow(counts: FlowCounts, stats: QueueStats, usual_size: float) -> forecast.FlowLoad:
    figures = stats.flows.get(counts.name)
    return forecast.FlowLoad(
        tenant=counts.tenant,
        priority=counts.priority,
        weight=counts.weight,
        size=(figures and figures.size.value) or usual_size,
        backlog=counts.queued if counts.has_ready else 0,
    )


def _deadlines(
    flows: Sequence[forecast.FlowLoad], due: Sequence[tuple[forecast.FlowLoad, int, float, bool]]
) -> tuple[Deadline, ...]:
    """Return the binding deadlines. Other flows' work counts too, which leaves a margin."""
    # At one token a second, an ETA is a number of tokens.
    turns = forecast.Forecast(flows, rate=1)
    found = [
        Deadline(seconds, (turns.place(flow, min(ahead, flow.backlog - 1))[1] or 0), is_batch)
        for flow, ahead, seconds, is_batch in due
        if flow.backlog and seconds > 0
    ]
    binding: list[Deadline] = []
    for deadline in sorted(found, key=lambda d: (d.seconds, -d.tokens)):
        if not binding or deadline.tokens > binding[-1].tokens:
            binding.append(deadline)
    return tuple(binding)
