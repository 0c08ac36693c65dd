"""The rate estimator: derive replica speed, request sizes and arrival rates from the counters."""

import math
import statistics
import time
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence

from queue_service.ledger.db.database import Database
from queue_service.ledger.stats import queue_stats
from queue_service.ledger.stats.queue_stats import FlowCounts, FlowStats, QueueStats
from queue_service.scheduling.fair import LEAST_TOKENS

_SPEED_SECONDS, _SPEED_REQUESTS = 10, 32
"""The speed is averaged over about the longer of these, which suits fast and slow engines."""
_SIZE_REQUESTS = 256
_PERIODS = 5
_PERIOD_REQUESTS = 16
_PERIOD_SECONDS = (4, 1200)
"""The limits on an arrival period, which lasts as long as `_PERIOD_REQUESTS` take to end."""
_LONGEST_GAP_SECONDS = 15
"""Readings that are further apart are not used to measure speed."""


class RateEstimator:
    """Reads the counters, and publishes each model's stats."""

    def __init__(self, database: Database, base_models: Mapping[str, str]) -> None:
        self._database = database
        self._base_models = base_models
        self._models: dict[str, ModelEstimator] = {}
        self._published: dict[str, bytes] = {}

    @property
    def has_work(self) -> bool:
        return any(estimator.has_work for estimator in self._models.values())

    async def update(self) -> int:
        """Publish the changed stats of models that have work. Return the number of flows."""
        flow_counts, now = await queue_stats.read_flow_counts(self._database), time.monotonic()
        by_model: dict[str, list[FlowCounts]] = defaultdict(list)
        for counts in queue_stats.with_removed_adapters_paused(flow_counts, self._base_models):
            by_model[counts.model].append(counts)
        for model in by_model.keys() - self._models.keys():
            stats, _ = await queue_stats.read(self._database, model)
            self._models[model] = ModelEstimator(stats, by_model[model], now)
        changed = {}
        for model, estimator in self._models.items():
            had_work = estimator.has_work
            estimator.read(by_model[model], now)
            if had_work or estimator.has_work:
                figures = estimator.stats.model_dump_json(exclude_defaults=True).encode()
                if figures != self._published.get(model):
                    changed[model] = figures
        await queue_stats.publish(self._database, changed)
        self._published |= changed
        return len(flow_counts)


class ModelEstimator:
    """Estimates one model's stats, continuing from the stats that it is given."""

    def __init__(self, stats: QueueStats, flow_counts: Sequence[FlowCounts], now: float) -> None:
        self.stats = stats
        self._last = {counts.id: counts for counts in flow_counts}
        self._read_at = self._period_began = now
        self._arrived = Counter[str]()
        self._rates: dict[str, deque[float]] = {
            name: deque([flow.arrivals] * _PERIODS, _PERIODS) for name, flow in stats.flows.items()
        }
        self._timed_requests = 0
        self._was_full = False
        self._warming = 0
        """How many requests must end before newly added replicas are at full speed."""

    @property
    def has_work(self) -> bool:
        return any(counts.unfinished for counts in self._last.values())

    def read(self, flow_counts: Sequence[FlowCounts], now: float) -> None:
        for flow in self.stats.flows.values():
            flow.running = 0
        changes = [self._read_flow(counts) for counts in flow_counts]
        served, tokens = sum(n for n, _ in changes), sum(n for _, n in changes)
        self.stats.size.add(tokens, served, math.exp(-served / _SIZE_REQUESTS))
        self._time(flow_counts, served, tokens, now - self._read_at)
        if now - self._period_began >= (period := self._period_seconds(flow_counts)):
            self._end_period(flow_counts, now - self._period_began, period)
            self._period_began = now
        self._last, self._read_at = {counts.id: counts for counts in flow_counts}, now

    def _read_flow(self, counts: FlowCounts) -> tuple[int, int]:
        """Return the requests and tokens that a flow was served since the last reading."""
        last = self._last.get(counts.id)
        before = (last.admitted, last.served, last.tokens) if last else (0, 0, 0)
        # Counters go down when the ledger is restored from a backup.
        admitted, served, tokens = (
            max(count - earlier, 0)
            for count, earlier in zip(
                (counts.admitted, counts.served, counts.tokens), before, strict=True
            )
        )
        tokens = tokens or served * LEAST_TOKENS
        if (flow := self.stats.flows.get(counts.name)) is None:
            flow = FlowStats(tenant=counts.tenant, priority=counts.priority)
            self.stats.flows[counts.name] = flow
        flow.weight, flow.running = counts.weight, counts.running
        flow.size.add(tokens, served, math.exp(-served / _SIZE_REQUESTS))
        # A batch is finite, so its lines are not steady arrivals however long they take to load.
        self._arrived[counts.name] += 0 if counts.batch_id else admitted
        return served, tokens

    def _time(
        self, flow_counts: Sequence[FlowCounts], served: int, tokens: int, seconds: float
    ) -> None:
        """Update the speed, using only time in which the replicas were saturated."""
        before = list(self._last.values())
        was_full, self._was_full = self._was_full, any(map(self._has_waited, flow_counts))
        if flow_counts and before and flow_counts[0].replicas > before[0].replicas:
            self._warming = sum(counts.running for counts in flow_counts) * self.stats.has_speed
        if self._warming:
            self._warming = max(self._warming - served, 0)
            return
        if not (flow_counts and _has_backlog(before) and 0 < seconds <= _LONGEST_GAP_SECONDS):
            return
        held = sum(counts.running for counts in before)
        is_still_busy = was_full and 2 * sum(t.running for t in flow_counts) > held
        if not (
            (self._was_full or is_still_busy) and before[0].replicas and flow_counts[0].replicas
        ):
            return
        # Requests that began together end in waves, so the mean must span several waves.
        faded = min(seconds / _SPEED_SECONDS, served / max(_SPEED_REQUESTS, 3 * held))
        replicas = (before[0].replicas + flow_counts[0].replicas) / 2
        self.stats.speed.add(tokens, seconds * replicas, math.exp(-faded))
        self._timed_requests += served
        # The shortest requests end first, while most of the work so far is in those still running.
        self.stats.has_speed |= self._timed_requests >= max(held / 2, 1)

    def _has_waited(self, counts: FlowCounts) -> bool:
        """Return whether a request has stayed queued since the last reading.

        A reading can also fall between an arrival and its claim. If that counted, a light load
        would be measured as the replicas' speed, and the fleet would never shrink.
        """
        last = self._last.get(counts.id)
        arrived = counts.admitted - (last.admitted if last else 0)
        return _has_backlog([counts]) and counts.queued > arrived

    def _period_seconds(self, flow_counts: Sequence[FlowCounts]) -> float:
        least, most = _PERIOD_SECONDS
        speed, size = self.stats.speed.value, self.stats.size.value
        if not (speed and size and self.stats.has_speed):
            return least
        replicas = max(flow_counts[0].replicas if flow_counts else 0, 1)
        return min(max(_PERIOD_REQUESTS * size / (speed * replicas), least), most)

    def _end_period(self, flow_counts: Sequence[FlowCounts], seconds: float, period: float) -> None:
        open_flows = {counts.name for counts in flow_counts}
        for name, flow in list(self.stats.flows.items()):
            rates = self._rates.setdefault(name, deque([0.0] * _PERIODS, _PERIODS))
            rates.append(self._arrived[name] / seconds)
            flow.arrivals = _steady(rates, period)
            if name not in open_flows and not any(rates):
                del self.stats.flows[name], self._rates[name]
        self._arrived.clear()


def _has_backlog(flow_counts: Sequence[FlowCounts]) -> bool:
    return any(counts.has_ready and not counts.is_paused for counts in flow_counts)


def _steady(rates: Sequence[float], period: float) -> float:
    """Return the mean without bursts. The median alone would miss a sparse stream."""
    most = 3 * statistics.median(rates) + 2.5 / period
    return statistics.fmean(rate for rate in rates if rate <= most)
