"""Convert the fleet's state to Prometheus metrics."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from queue_service.api.monitoring.intake import KafkaOffsets
from queue_service.api.monitoring.schemas import Condition, Fleet, FleetModel, IntakeState, State
from queue_service.ledger.queue.usage import UsageTotal
from queue_service.ledger.stats.health import PERCENTILES, Timing
from queue_service.protocol.status import END_STATES
from queue_service.settings import Settings

Rows = Iterable[tuple[Any, ...]]
"""Each row holds the label values and then the sample's value. A value of None is skipped."""

_MODEL_GAUGES: dict[str, tuple[str, Callable[[FleetModel], float]]] = {
    "requests_queued": ("Requests that are queued.", lambda m: m.queued),
    "requests_running": ("Requests that replicas hold.", lambda m: m.running),
    "requests_paused": ("Queued requests that a pause holds.", lambda m: m.paused),
    "requests_retrying": ("Queued requests in backoff after a failure.", lambda m: m.retrying),
    "oldest_wait_seconds": (
        "The age of the oldest queued request that is not paused.",
        lambda m: m.oldest_wait_seconds or 0,
    ),
    "model_blocked": ("1 if /v1/fleet has a blocked_reason.", lambda m: bool(m.blocked_reason)),
    "rollout_broken": ("1 if a new version can't start.", lambda m: bool(m.rollout_error)),
    "replicas_desired": ("The target number of replicas.", lambda m: m.desired_replicas),
    "replicas_max": (
        "The most replicas that the settings allow.",
        lambda m: sum(pool.max for pool in m.pools),
    ),
    "replicas_outdated": (
        "Replicas that run on earlier settings.",
        lambda m: sum(replica.outdated for replica in m.replicas),
    ),
    "accelerators_held": (
        "GPUs and TPU chips that replicas hold.",
        lambda m: sum(replica.accelerators for replica in m.replicas),
    ),
}


def of_connections(
    offsets: KafkaOffsets, settings: Settings, *, postgres_up: bool
) -> Iterator[Metric]:
    """The metrics that don't need the ledger."""
    yield _gauge("postgres_up", "1 if the ledger answered.", "", [(postgres_up,)])
    yield _gauge("kafka_up", "1 if Kafka answered.", "", [(offsets.outage is None,)])
    kept, written = offsets.totals(settings.kafka.dead_letters_topic) or (None, None)
    yield _gauge("dead_letters", "Dead letters that Kafka still keeps.", "", [(kept,)])
    yield _counter("dead_letters_written", "Dead letters ever written.", "", [(written,)])


def of_models(models: Sequence[FleetModel]) -> Iterator[Metric]:
    for name, (description, value_of) in _MODEL_GAUGES.items():
        yield _gauge(name, description, "model", ((m.name, value_of(m)) for m in models))
    conditions = ((m.name, c, m.condition == c) for m in models for c in get_args(Condition))
    yield _gauge(
        "model_condition", "1 for the model's current condition.", "model condition", conditions
    )
    counts = Counter((m.name, replica.state) for m in models for replica in m.replicas)
    states = ((m.name, s, counts[m.name, s]) for m in models for s in get_args(State))
    yield _gauge("replicas", "Replicas in each state.", "model state", states)


def of_service(fleet: Fleet) -> Iterator[Metric]:
    yield _gauge(
        "workers_up", "1 if `queue-service workers` is running.", "", [(fleet.workers_up,)]
    )
    yield _gauge("batches_open", "Batches that have not ended.", "", [(fleet.open_batches,)])
    age = [(fleet.oldest_transaction_seconds,)]
    yield _gauge("oldest_transaction_seconds", "How long vacuum has been held back.", "", age)
    owed = ((d.kind, d.owed) for d in fleet.deliveries)
    yield _gauge("deliveries_owed", "Deliveries that are waiting in the outbox.", "kind", owed)
    ages = ((d.kind, d.oldest_seconds or 0) for d in fleet.deliveries)
    yield _gauge("oldest_delivery_seconds", "The age of the oldest waiting delivery.", "kind", ages)
    topics = fleet.intake if fleet.kafka_up else []
    lags = ((t.topic, t.lag) for t in topics)
    yield _gauge("intake_lag_records", "Kafka records not yet in the ledger.", "topic", lags)
    states = ((t.topic, s, t.state == s) for t in topics for s in get_args(IntakeState))
    yield _gauge("intake_state", "1 for the topic's current state.", "topic state", states)


def of_totals(
    models: Sequence[FleetModel],
    admitted: Mapping[str, int],
    totals: Sequence[UsageTotal],
    settings: Settings,
) -> Iterator[Metric]:
    """Every series is reported from 0, or PromQL's `rate` would miss its first increase."""
    bases = settings.base_models
    totals = [replace(total, model=bases.get(total.model, total.model)) for total in totals]
    names = sorted({"", *(m.name for m in models), *admitted, *(t.model for t in totals)})
    sums = Counter[tuple[str, str]]()
    for total in totals:
        for count in (*END_STATES, "input_tokens", "output_tokens"):
            sums[total.model, count] += getattr(total, count)
    arrived = ((name, admitted.get(name, 0)) for name in names if name)
    yield _counter("requests_admitted", "Requests that have been queued.", "model", arrived)
    ended = ((name, status, sums[name, status]) for name in names for status in END_STATES)
    yield _counter("requests_ended", "Requests that have ended.", "model status", ended)
    tokens = ((n, k, sums[n, f"{k}_tokens"]) for n in names if n for k in ("input", "output"))
    yield _counter("tokens", "Tokens used, as in the usage report.", "model kind", tokens)


def of_timings(timings: Sequence[Timing]) -> Iterator[Metric]:
    waits = ((t.model, *pair) for t in timings for pair in zip(PERCENTILES, t.waits, strict=True))
    yield _gauge("recent_wait_seconds", "From acceptance to start.", "model percentile", waits)
    runs = ((t.model, *pair) for t in timings for pair in zip(PERCENTILES, t.runs, strict=True))
    yield _gauge("recent_run_seconds", "From start to end.", "model percentile", runs)


def of_tenants(unfinished: Mapping[str, int], settings: Settings) -> Iterator[Metric]:
    names = sorted({*settings.tenants, *unfinished})
    counts = ((name, unfinished.get(name, 0)) for name in names)
    yield _gauge("tenant_requests_unfinished", "Queued and running.", "tenant", counts)
    limits = ((name, settings.tenant(name).max_queued) for name in names)
    yield _gauge("tenant_requests_limit", "The setting max_queued.", "tenant", limits)


def _gauge(name: str, description: str, labels: str, rows: Rows) -> Metric:
    return _filled(GaugeMetricFamily(f"qs_{name}", description, labels=labels.split()), rows)


def _counter(name: str, description: str, labels: str, rows: Rows) -> Metric:
    return _filled(CounterMetricFamily(f"qs_{name}", description, labels=labels.split()), rows)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, rows: Rows) -> Metric:
    for *labels, value in rows:
        if value is not None:
            family.add_metric([str(label) for label in labels], float(value))
    return family
