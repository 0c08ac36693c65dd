"""Build the reply of `GET /v1/fleet`: a snapshot of the whole service."""

from collections.abc import Iterator

from queue_service.api.monitoring.intake import IntakeMonitor, KafkaOffsets
from queue_service.api.monitoring.models import LedgerSnapshot, describe_models, rounded
from queue_service.api.monitoring.rates import GROWTH_SECONDS, THROUGHPUT_SECONDS
from queue_service.api.monitoring.schemas import Deliveries, Fleet
from queue_service.base import wording
from queue_service.ledger.db.database import Database
from queue_service.ledger.fleet import fleet, plans, settings_problems
from queue_service.ledger.queue import pauses
from queue_service.ledger.stats import deadlines, health, history, inspection, queue_stats
from queue_service.settings import Settings
from queue_service.settings.models import Target

_LATE_SECONDS = 300
_LATE = {
    "webhook": "its receiver fails or is slow, or the delivery worker is down",
    "topic": "Kafka refuses it, or the delivery worker is down",
}


async def read_fleet(
    settings: Settings, database: Database, intake_monitor: IntakeMonitor, offsets: KafkaOffsets
) -> Fleet:
    """The caller reads `offsets` before this reads the ledger, so that lag is never overstated."""
    vitals, planned = await health.read(database), await plans.read(database)
    flows = await queue_stats.read_flow_counts(database)
    snapshot = LedgerSnapshot(
        flows=flows,
        stats=await queue_stats.read_many(database, {flow.model for flow in flows}),
        batches=await deadlines.open_batches(database),
        last_minutes=await history.read(database, GROWTH_SECONDS),
        backlogs=await fleet.backlog_by_tenant(database),
        replicas=await fleet.replicas(database),
        plans=planned,
        pauses=await pauses.overlapping(database, pauses.Scope()),
        last_minute=await history.read(database, THROUGHPUT_SECONDS),
        workers_up=vitals.has_leader or bool(planned),
    )
    intake = await intake_monitor.topics(offsets)
    lags = [topic.lag for topic in intake if topic.lag is not None]
    dead_letters = offsets.totals(settings.kafka.dead_letters_topic)
    found = Fleet(
        measured_at=snapshot.last_minute.end,
        models=describe_models(settings, snapshot),
        pauses=snapshot.pauses,
        problems=[],
        workers_up=snapshot.workers_up,
        kafka_up=offsets.outage is None,
        intake_lag=sum(lags) if lags else None,
        intake=intake,
        deliveries=[
            Deliveries(
                kind=outbox.kind, owed=outbox.owed, oldest_seconds=rounded(outbox.oldest_seconds)
            )
            for outbox in await health.outbox_backlogs(database)
        ],
        open_batches=vitals.open_batches,
        dead_letters=dead_letters[0] if dead_letters else None,
        oldest_transaction_seconds=round((await health.oldest_transaction(database)).seconds, 3),
    )
    found.problems.extend([*await _write_problems(database), *_problems(found, offsets)])
    found.problems.extend(await _settings_problems(settings, database))
    return found


async def _settings_problems(settings: Settings, database: Database) -> list[str]:
    problems = await settings_problems.read(database)
    for model, adapter, count in await fleet.backlog_by_adapter(database):
        if settings.target(adapter) != Target(adapter, model):
            problems.append(
                f"The model {model!r} has no adapter {adapter!r} any more, so {count:,} requests "
                "wait. Add it back, or cancel them."
            )
    return problems


async def _write_problems(database: Database) -> list[str]:
    """Problems that let this process read the ledger but stop the workers from writing to it."""
    server = await inspection.server(database)
    if server.is_read_only:
        return [
            "Postgres is read-only, so nothing starts or ends. Name the primary in postgres.url."
        ]
    if denied := await inspection.denied(database):
        more = f" and {len(denied) - 3} more" if len(denied) > 3 else ""
        lack = f"Postgres's role {server.role} lacks rights on {', '.join(denied[:3])}{more}."
        return [f"{lack} `queue-service doctor` says what to grant."]
    return []


def _problems(found: Fleet, offsets: KafkaOffsets) -> Iterator[str]:
    if not found.workers_up:
        yield "No `queue-service workers` runs, so nothing is scaled or replaced. Start it."
    if offsets.outage:
        yield f"{offsets.outage}. Submits get 503 meanwhile, and queued work goes on."
    for topic in found.intake:
        if topic.state not in ("ok", "paused", "limited") and not offsets.outage:
            yield f"{topic.topic}: {topic.reason}"
    for waiting in found.deliveries:
        if (seconds := waiting.oldest_seconds or 0) > _LATE_SECONDS:
            age = wording.duration(seconds)
            yield f"A {waiting.kind} delivery has waited for {age}: {_LATE[waiting.kind]}."
    if found.oldest_transaction_seconds > health.LONG_TRANSACTION_SECONDS:
        yield (
            f"A transaction has been open for {wording.duration(found.oldest_transaction_seconds)} "
            "in the ledger's database. It holds back vacuum, which slows the queue: find it in "
            "pg_stat_activity."
        )
