"""Read given partitions from given offsets.

No consumer group assigns partitions: the ledger holds the positions and a replay changes nothing,
so there is nothing for a rebalance to protect, and a restarted reader need not wait for one.
"""

import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.client import AIOKafkaClient, CoordinationType
from aiokafka.errors import for_code
from aiokafka.protocol.commit import OffsetCommitRequest

from queue_service.kafka import workarounds
from queue_service.kafka.connection import Connection, client_options, deadline, plain_connection
from queue_service.kafka.errors import KafkaUnavailableError
from queue_service.kafka.record_batches import Budget, RecordBatches
from queue_service.protocol.offsets import Partition, Position
from queue_service.settings import KafkaSettings

MAX_GROUP_RECORDS = 1000
MAX_GROUP_BYTES = 16 << 20
STALL_SECONDS = 10
_BUSY_FETCH_MS, _IDLE_FETCH_MS = 200, 2000
"""When a leader moves, a record can wait behind two idle fetches."""


class _FetchWait:
    """How long a broker may hold a fetch that finds no records. It is read as each is sent.

    A fetch leaves out the partitions that are paused or have unread records in memory, and they
    can't be fetched until it returns. So it may be long only while there are none.
    """

    is_idle = False

    def __index__(self) -> int:
        return _IDLE_FETCH_MS if self.is_idle else _BUSY_FETCH_MS


class PartitionReader:
    """Reads its partitions in groups of records. `open_reader` makes one."""

    def __init__(self, consumer: AIOKafkaConsumer, max_bytes: int, fetch_wait: _FetchWait) -> None:
        self._fetch_wait = fetch_wait
        self._budget = Budget(max_bytes)
        self.epochs: dict[Partition, int] = {}
        """The leader epoch of the last record that has been fetched from each partition."""
        parser = partial(RecordBatches, self._budget)
        workarounds.parse_fetches_with(consumer, parser, self._note_epoch)
        self._consumer = consumer
        self._behind_since: dict[tuple[Partition, int], float] = {}
        self._held: set[Partition] = set()

    async def read(self, wait: float, most: int = MAX_GROUP_RECORDS) -> list[ConsumerRecord]:
        """The next group of records, as soon as there is one."""
        try:
            async with deadline():
                found = await self._consumer.getmany(
                    timeout_ms=int(wait * 1000), max_records=min(most, MAX_GROUP_RECORDS)
                )
        finally:
            self._budget.used = 0
        self._fetch_wait.is_idle = not found and self._consumer.paused() <= self._held
        return [record for records in found.values() for record in records]

    async def between(
        self, partition: Partition, start: int, end: int
    ) -> AsyncIterator[list[ConsumerRecord]]:
        """The records of one partition from `start` up to `end`, in groups. Pauses the rest."""
        at = TopicPartition(*partition)
        while start < end:
            # Repeated for each group, since the caller may have read elsewhere in between.
            self._consumer.pause(*self._consumer.assignment() - {at})
            self._consumer.resume(at)
            if (await self.offsets())[partition] != start:
                self._consumer.seek(at, start)
            if await self.is_stalled({partition: Position("", end)}):
                raise KafkaUnavailableError("Reading has stalled, or a transaction is open")
            group = await self.read(0.2)
            start = (await self.offsets())[partition]
            self._behind_since = {} if group else self._behind_since
            yield [record for record in group if record.offset < end]

    async def offsets(self) -> dict[Partition, int]:
        """The next offset to read, which is past transaction markers and aborted records too."""
        async with deadline():
            return {
                p: await self._consumer.position(p) for p in sorted(self._consumer.assignment())
            }

    async def is_stalled(self, ends: Mapping[Partition, Position]) -> bool:
        """Whether a partition with records to read has not advanced for too long.

        A consumer whose fetching has failed raises nothing: it only returns no records.
        """
        now, held = time.monotonic(), self._consumer.paused()
        self._behind_since = {
            (at, offset): self._behind_since.get((at, offset), now)
            for at, offset in (await self.offsets()).items()
            if at not in held and offset < ends[at].offset
        }
        return any(now - since > STALL_SECONDS for since in self._behind_since.values())

    def expect_no_progress(self) -> None:
        """Note that the caller has chosen not to read, which is no stall."""
        self._behind_since = {}

    def hold_at(self, partition: Partition, offset: int) -> None:
        """Read no more of a partition, and report `offset` for it."""
        self._consumer.seek(TopicPartition(*partition), offset)
        self._consumer.pause(TopicPartition(*partition))
        self._held.add(partition)

    def set_paused(self, topic: str, paused: bool) -> None:
        """Pause or resume a topic. A partition stopped by `hold_at` stays paused."""
        partitions = [at for at in self._consumer.assignment() - self._held if at.topic == topic]
        if paused:
            self._consumer.pause(*partitions)
            self._behind_since = {k: t for k, t in self._behind_since.items() if k[0][0] != topic}
        else:
            self._consumer.resume(*partitions)

    def _note_epoch(self, partition: Partition, batches: RecordBatches) -> None:
        self.epochs[partition] = batches.last_epoch()


class Committer:
    """Commits intake's offsets as the group `PREFIX.intake`. Only lag monitors read this."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._group = settings.intake_group
        self._connection = plain_connection(settings)

    async def commit(self, offsets: Mapping[Partition, int]) -> None:
        topics = defaultdict(list)
        for (topic, index), offset in offsets.items():
            topics[topic].append((index, offset, ""))
        async with self._connection.use() as client:
            coordinator = await client.coordinator_lookup(CoordinationType.GROUP, self._group)
            request = OffsetCommitRequest(
                self._group,
                OffsetCommitRequest.DEFAULT_GENERATION_ID,
                "",
                OffsetCommitRequest.DEFAULT_RETENTION_TIME,
                list(topics.items()),
            )
            for _, partitions in (await client.send(coordinator, request)).topics:
                for _, code in partitions:
                    if code:
                        raise for_code(code)()

    async def close(self) -> None:
        await self._connection.close()


@asynccontextmanager
async def open_reader(
    settings: KafkaSettings, offsets: Mapping[Partition, int], max_bytes: int = MAX_GROUP_BYTES
) -> AsyncIterator[PartitionReader]:
    fetch_wait = _FetchWait()
    connection = Connection(
        lambda: _create(settings, fetch_wait),
        AIOKafkaConsumer.start,
        AIOKafkaConsumer.stop,
        settings,
    )
    try:
        async with connection.use() as consumer:
            reader = PartitionReader(consumer, max_bytes, fetch_wait)
            consumer.assign([TopicPartition(*partition) for partition in offsets])
            for partition, offset in offsets.items():
                consumer.seek(TopicPartition(*partition), offset)
            # Here a lost broker is noticed. In the background it would take a whole timeout.
            await workarounds.client_of(consumer).force_metadata_update()
        yield reader
    finally:
        await connection.close()


def _create(
    settings: KafkaSettings, fetch_wait: _FetchWait
) -> tuple[AIOKafkaConsumer, AIOKafkaClient]:
    consumer = AIOKafkaConsumer(
        **client_options(settings),
        enable_auto_commit=False,
        auto_offset_reset="none",
        isolation_level="read_committed",
        fetch_max_wait_ms=fetch_wait,
        consumer_timeout_ms=_IDLE_FETCH_MS,
        fetch_max_bytes=8 << 20,
    )
    client = workarounds.client_of(consumer)
    workarounds.never_create_topics(client)
    return consumer, client
