"""Read given partitions from given offsets.

No consumer group hands out partitions: the ledger holds the positions and a replay changes nothing,
so there is nothing for a rebalance to protect, and a restarted reader need not wait for one.
"""

import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.client import CoordinationType
from aiokafka.protocol.commit import OffsetCommitRequest

from queue_service.kafka import lenient
from queue_service.kafka.connection import (
    KafkaUnavailableError,
    client_options,
    deadline,
    plain_connection,
)
from queue_service.kafka.topics import Partition, Position
from queue_service.settings import KafkaSettings

MAX_GROUP_RECORDS = 500
STALL_SECONDS = 10


class Reader:
    def __init__(self, consumer: AIOKafkaConsumer) -> None:
        self._consumer = consumer
        self._behind_since: dict[tuple[Partition, int], float] = {}

    async def read(self, wait: float) -> list[ConsumerRecord]:
        """The next group of records, as soon as there is one."""
        async with deadline():
            found = await self._consumer.getmany(
                timeout_ms=int(wait * 1000), max_records=MAX_GROUP_RECORDS
            )
        return [record for records in found.values() for record in records]

    async def offsets(self) -> dict[Partition, int]:
        """Where reading goes on, which is past transaction markers and aborted records too."""
        async with deadline():
            return {
                p: await self._consumer.position(p) for p in sorted(self._consumer.assignment())
            }

    async def is_stalled(self, ends: Mapping[Partition, Position]) -> bool:
        """Whether a partition with records to read has stood still for too long.

        A consumer whose fetching has broken down raises nothing: it only returns no records.
        """
        now, held = time.monotonic(), self._consumer.paused()
        self._behind_since = {
            (at, offset): self._behind_since.get((at, offset), now)
            for at, offset in (await self.offsets()).items()
            if offset < ends[at].offset and at not in held
        }
        return any(now - since > STALL_SECONDS for since in self._behind_since.values())

    def hold_at(self, partition: Partition, offset: int) -> None:
        """Read no more of a partition, and report `offset` for it."""
        self._consumer.seek(TopicPartition(*partition), offset)
        self._consumer.pause(TopicPartition(*partition))


class Committer:
    """Tells Kafka how far intake is, as the group `PREFIX.intake`. Only lag monitors read this."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._group = f"{settings.topic_prefix}.intake"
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
            await client.send(coordinator, request)

    async def close(self) -> None:
        await self._connection.close()


@asynccontextmanager
async def open_reader(
    settings: KafkaSettings, offsets: Mapping[Partition, int]
) -> AsyncIterator[Reader]:
    lenient.install()
    consumer = AIOKafkaConsumer(
        **client_options(settings),
        enable_auto_commit=False,
        auto_offset_reset="none",
        isolation_level="read_committed",
        fetch_max_wait_ms=200,
        fetch_max_bytes=8 << 20,
    )
    try:
        async with deadline():
            await consumer.start()
            consumer.assign([TopicPartition(*partition) for partition in offsets])
            for partition, offset in offsets.items():
                consumer.seek(TopicPartition(*partition), offset)
        yield Reader(consumer)
    finally:
        # A stop that is cut short, as it is while a fetch backs off, leaves the connections open.
        for close in (consumer.stop, consumer._client.close):
            with suppress(KafkaUnavailableError):
                async with deadline():
                    await close()
