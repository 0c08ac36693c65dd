"""Write records, and return once every in-sync broker has them."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.client import AIOKafkaClient
from aiokafka.errors import (
    CorruptRecordException,
    KafkaConnectionError,
    MessageSizeTooLargeError,
    RecordListTooLargeError,
    UnknownError,
)

from queue_service.kafka import packing
from queue_service.kafka.connection import DEADLINE_SECONDS, Connection, client_options
from queue_service.protocol.limits import MAX_RECORD_BYTES
from queue_service.settings import KafkaSettings

_TOO_LARGE = (MessageSizeTooLargeError, RecordListTooLargeError)
# aiokafka has no class for INVALID_RECORD, a compacted topic's reply to a record with no key.
_INVALID = (CorruptRecordException, UnknownError)
_SLOWEST_BYTES_A_SECOND = 4 << 20
_BATCH_BYTES = 128 << 10
_PACKED_FROM = 64
"""Fewer records are sent one by one, and so share batches with those of other callers."""

Headers = list[tuple[str, bytes | None]]


@dataclass(slots=True)
class Record:
    topic: str
    key: bytes | None
    value: bytes | None
    headers: Headers = field(default_factory=list)


_Acks = dict["asyncio.Future[object]", list[int]]
"""What is awaited, each with the indexes of the records that it stands for."""
_Send = Callable[[AIOKafkaProducer, Sequence[Record], _Acks], Awaitable[None]]
_Kinds = tuple[type[Exception], ...]


class Writer:
    def __init__(self, settings: KafkaSettings) -> None:
        # Two producers, or a single record would join a packed batch and share its refusal.
        self._connections: dict[_Send, Connection[AIOKafkaProducer]] = {
            send: Connection(lambda: _create(settings), AIOKafkaProducer.start, _stop)
            for send in (_send_singly, _send_packed)
        }

    async def write(self, records: Sequence[Record], *, or_invalid: bool = False) -> list[int]:
        """Write the records, and return the indexes of those that Kafka refused as too large.

        It refuses whole batches. So where a topic's limit is below `_BATCH_BYTES`, some of those
        may go through when they are written alone.
        """
        refusals = _TOO_LARGE + _INVALID if or_invalid else _TOO_LARGE
        if _are_bulk(records):
            # A topic with a low limit may refuse a packed batch, and yet take the smaller ones.
            places = await self._write(_send_packed, records, refusals)
            again = [records[place] for place in places]
            return [places[at] for at in await self._write(_send_singly, again, refusals)]
        return await self._write(_send_singly, records, refusals)

    async def _write(self, send: _Send, records: Sequence[Record], refusals: _Kinds) -> list[int]:
        if not records:
            return []
        size = sum(len(record.value or b"") for record in records)
        seconds = DEADLINE_SECONDS + size // _SLOWEST_BYTES_A_SECOND
        acks: _Acks = {}
        async with self._connections[send].use(seconds) as producer:
            try:
                await send(producer, records, acks)
                return await _refused_among(acks, refusals)
            except BaseException:
                for ack in acks:
                    ack.add_done_callback(_ignore)
                raise

    async def close(self) -> None:
        await asyncio.gather(*(connection.close() for connection in self._connections.values()))


def _create(settings: KafkaSettings) -> tuple[AIOKafkaProducer, AIOKafkaClient]:
    # Not an idempotent producer: ids already make a repeat harmless, and that one would hold on to
    # a failed write for ever.
    producer = AIOKafkaProducer(
        **client_options(settings),
        acks="all",
        max_request_size=MAX_RECORD_BYTES,
        max_batch_size=_BATCH_BYTES,
        partitioner=packing.partitioner,
    )
    return producer, producer.client


async def _stop(producer: AIOKafkaProducer) -> None:
    """Without a flush: whoever wrote what is left has been told that it failed."""
    try:
        await producer._sender.close()
    finally:
        unsent = producer._message_accumulator
        # Nobody waits for these, and asyncio would log each one's failure.
        for batch in itertools.chain.from_iterable(unsent._batches.values()):
            batch._drain_waiter.cancel()
        unsent.fail_all(KafkaConnectionError("The writer has stopped."))
        await producer.stop()


def _are_bulk(records: Sequence[Record]) -> bool:
    return len(records) >= _PACKED_FROM and all(
        r.key and r.topic == records[0].topic and _size(r) < _BATCH_BYTES for r in records
    )


def _size(record: Record) -> int:
    size = len(record.key or b"") + len(record.value or b"")
    for name, value in record.headers:
        size += len(name) + len(value or b"")
    return size


async def _send_packed(producer: AIOKafkaProducer, records: Sequence[Record], acks: _Acks) -> None:
    topic, unsent = records[0].topic, producer._message_accumulator
    for batch in packing.pack(records, len(await producer.partitions_for(topic))):
        # `send_batch` waits until a partition has nothing unsent, which may be never.
        queued = unsent._append_batch(batch.builder, TopicPartition(topic, batch.partition))
        acks[queued.future] = batch.places


async def _send_singly(producer: AIOKafkaProducer, records: Sequence[Record], acks: _Acks) -> None:
    for place, record in enumerate(records):
        try:
            ack = await producer.send(
                record.topic, record.value, record.key, headers=record.headers
            )
        except MessageSizeTooLargeError:
            ack = asyncio.get_running_loop().create_future()
            # A new one: the caught one's traceback would keep the record alive, in a cycle.
            ack.set_exception(MessageSizeTooLargeError())
        acks[ack] = [place]


async def _refused_among(acks: _Acks, refusals: _Kinds) -> list[int]:
    refused = []
    for ack, places in acks.items():
        try:
            await asyncio.shield(ack)  # A batch's future is the producer's own.
        except refusals:
            refused += places
    return sorted(refused)


def _ignore(ack: "asyncio.Future[object]") -> None:
    """The caller has been told that the write failed, and asyncio would log each part of it."""
    if not ack.cancelled():
        ack.exception()
