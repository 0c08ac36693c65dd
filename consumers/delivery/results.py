"""Publish the outbox's entries to Kafka results topics."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import structlog

from queue_service.base.backoff import backoff
from queue_service.consumers.periodic import Wakeup, retry
from queue_service.kafka import results
from queue_service.kafka.errors import KafkaUnavailableError
from queue_service.kafka.records import Record
from queue_service.kafka.writer import Writer
from queue_service.ledger.db.database import Database
from queue_service.ledger.queue import outbox
from queue_service.ledger.queue.outbox import OutboxEntry
from queue_service.settings import Settings
from queue_service.telemetry import tracing
from queue_service.telemetry.tracing import Span

_GROUP = 2000
_LINGER_SECONDS = 0.02
_PATIENCE_SECONDS = 0.1
_SETTLE_SECONDS = 5
_LONGEST_RETRY_SECONDS = 300

log = structlog.get_logger()


class ResultsPublisher:
    """Publishes results, one group at a time per topic, so a failing topic blocks no other."""

    def __init__(self, settings: Settings, database: Database) -> None:
        self.wakeup = Wakeup()
        self._kafka = settings.kafka
        self._database = database
        self._writers: dict[str, Writer] = defaultdict(lambda: Writer(settings.kafka))
        self._busy: set[str] = set()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    groups = await retry("results topic", self._take)
                    self._busy.update(groups)
                    begun = [tasks.create_task(self._deliver(*group)) for group in groups.items()]
                    count = sum(map(len, groups.values()))
                    del groups  # Free these answers before the next group is read.
                    if begun:
                        await asyncio.wait(begun, timeout=_PATIENCE_SECONDS)
                    await self.wakeup.wait()
                    if count < _GROUP:
                        await asyncio.sleep(_LINGER_SECONDS)
        finally:
            await asyncio.gather(*(writer.close() for writer in self._writers.values()))

    async def _take(self) -> dict[str, list[OutboxEntry]]:
        groups = defaultdict(list)
        for entry in await outbox.take(
            self._database,
            "topic",
            busy=dict.fromkeys(self._busy, _GROUP),
            per_destination=_GROUP,
            limit=_GROUP,
            seconds=_SETTLE_SECONDS,
        ):
            groups[entry.destination].append(entry)
        return groups

    async def _deliver(self, destination: str, group: list[OutboxEntry]) -> None:
        topic = destination or self._kafka.results_topic
        job = f"results topic {topic}"

        async def publish_unless_erased() -> list[OutboxEntry]:
            return await self._publish(topic, await outbox.still_pending(self._database, group))

        try:
            refused = await self._publish(topic, group)
        except KafkaUnavailableError:
            refused = await retry(job, publish_unless_erased)
        delays = {entry.id: backoff(entry.tries, 1, _LONGEST_RETRY_SECONDS) for entry in refused}
        if refused:
            cause = "it is over max.message.bytes, or has no key and the topic is compacted"
            first = tracing.log_fields(refused[0].status["id"], refused[0].trace)
            facts = first | {"topic": topic, "count": len(refused)}
            log.error("Kafka refused a result, which will be retried", cause=cause, **facts)
        done = [entry.id for entry in group if entry.id not in delays]
        await retry(job, lambda: outbox.remove(self._database, done))
        await retry(job, lambda: outbox.postpone(self._database, delays))
        self._busy.remove(destination)
        self.wakeup.wake()

    async def _publish(self, topic: str, group: list[OutboxEntry]) -> list[OutboxEntry]:
        """Write entries, and return those that the topic refuses even singly and shortened."""
        later = [entry for entry in group if not results.is_readable(entry.return_address)]
        group = [entry for entry in group if results.is_readable(entry.return_address)]
        # A broker refuses a whole batch for its size, or for one record in it.
        for entry in await self._write(topic, group, results.result_record):
            if len(group) == 1 or await self._write(topic, [entry], results.result_record):
                later += await self._write(topic, [entry], results.short_result_record)
        return later

    async def _write(
        self, topic: str, group: list[OutboxEntry], make: Callable[[Any, str, bytes | None], Record]
    ) -> list[OutboxEntry]:
        spans = [_begin_span(entry, topic) for entry in group]
        records = [
            results.in_trace(make(entry.status, topic, entry.return_address), span.traceparent)
            for entry, span in zip(group, spans, strict=True)
        ]
        refused = await self._writers[topic].write(records, or_invalid=True)
        for place, span in enumerate(spans):
            span.end(error="record_refused" if place in refused else None)
        return [group[place] for place in refused]


def _begin_span(entry: OutboxEntry, topic: str) -> Span:
    if entry.trace is None:
        return Span(None)
    status = entry.status
    about = tracing.base_attributes(status["id"], status["tenant"], status["model"])
    attributes = (
        about | tracing.kafka_attributes(topic) | {"queue_service.status": status["status"]}
    )
    return Span.follow("publish", entry.trace, attributes, kind="PRODUCER")
