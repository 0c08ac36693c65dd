"""Choose the offsets from which intake starts or resumes reading a topic."""

from collections.abc import Sequence

import structlog

from queue_service.consumers.intake.topics import OffsetMonitor
from queue_service.kafka.errors import KafkaUnavailableError
from queue_service.kafka.topics import OffsetClient, TopicOffsets
from queue_service.ledger.db.database import Database, open_database
from queue_service.ledger.queue import admission, source_starts
from queue_service.protocol.offsets import Partition, Position
from queue_service.settings import Settings, SourceSettings

log = structlog.get_logger()


async def find_starts(
    topic: str, settings: Settings, database: Database, monitor: OffsetMonitor
) -> dict[Partition, Position]:
    """Return the position from which to read each partition of the topic."""
    latest, source = await monitor.latest(), settings.source(topic)
    exists = bool(latest.of(topic))
    if source and await source_starts.read(database, topic) is None:
        await _record_starts(latest, settings.sources, database)
    if not exists and source:
        raise KafkaUnavailableError(f"Kafka has no topic {topic}. It is read once it is created")
    if not exists:
        return {}
    fixed = (source and await source_starts.read(database, topic)) or {}
    # Read these before the end offsets, which an outgoing intake could otherwise pass.
    stored = await admission.read_positions(database)
    firsts = (await monitor.offset_client.starts(topic)).of(topic)
    ends = (await monitor.offset_client.committed_ends(topic)).of(topic)
    return {
        at: resume_position(at, stored.get(at), fixed.get(at), first, ends[at])
        for at, first in firsts.items()
        if at in ends and ends[at].generation == first.generation
    }


async def record_source_starts(settings: Settings) -> None:
    """Record the sources' start offsets before any intake runs, so that `latest` means now."""
    if not settings.sources:
        return
    offset_client = OffsetClient(settings.kafka, [source.topic for source in settings.sources])
    try:
        async with open_database(settings.postgres) as database:
            await _record_starts(await offset_client.committed_ends(), settings.sources, database)
    finally:
        await offset_client.close()


async def _record_starts(
    ends: TopicOffsets, sources: Sequence[SourceSettings], database: Database
) -> None:
    """Record all starts from one snapshot, so no stage of a chain misses its first input.

    A missing topic has no end offsets, and is read from its beginning once it is created. A topic
    whose offsets can't be fetched may have records, and is left for later.
    """
    for source in sources:
        if source.topic not in ends.errors:
            skipped = ends.of(source.topic) if source.start == "latest" else {}
            await source_starts.record(database, source.topic, skipped)


def resume_position(
    at: Partition, stored: Position | None, start: Position | None, first: Position, end: Position
) -> Position:
    """Return where to resume. Going back as far as `start` is safe: admission is idempotent."""
    start = start if start and start.generation == first.generation else None
    stored = stored if stored and stored.generation == first.generation else start
    if stored is None:
        return first
    if stored.offset < first.offset:
        lost = first.offset - stored.offset
        log.error("Kafka deleted records before intake read them", partition=at, lost=lost)
        return first
    if stored.offset > end.offset:
        log.error("Kafka's log is shorter than it was, and is read again", partition=at)
        offset = min(start.offset, end.offset) if start else 0
        return Position(first.generation, max(offset, first.offset))
    return stored
