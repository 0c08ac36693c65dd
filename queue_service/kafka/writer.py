"""Write records, and return once every in-sync broker has them."""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from aiokafka import AIOKafkaProducer
from aiokafka.client import AIOKafkaClient
from aiokafka.errors import (
    CorruptRecordException,
    KafkaConnectionError,
    MessageSizeTooLargeError,
    RecordListTooLargeError,
    UnknownError,
)

from queue_service.kafka.connection import DEADLINE_SECONDS, Connection, client_options
from queue_service.limits import MAX_RECORD_BYTES
from queue_service.settings import KafkaSettings

_TOO_LARGE = (MessageSizeTooLargeError, RecordListTooLargeError)
# aiokafka has no class for INVALID_RECORD, a compacted topic's reply to a record with no key.
_INVALID = (CorruptRecordException, UnknownError)
_SLOWEST_BYTES_A_SECOND = 4 << 20

Headers = list[tuple[str, bytes | None]]


@dataclass(frozen=True, slots=True)
class Record:
    topic: str
    key: bytes | None
    value: bytes | None
    headers: Headers = field(default_factory=list)


class Writer:
    def __init__(self, settings: KafkaSettings) -> None:
        self._connection = Connection(lambda: _create(settings), AIOKafkaProducer.start, _stop)

    async def write(self, records: Sequence[Record], *, or_invalid: bool = False) -> list[int]:
        """Write the records, and return the indexes of those that Kafka refused as too large."""
        if not records:
            return []
        refusals = _TOO_LARGE + _INVALID if or_invalid else _TOO_LARGE
        size = sum(len(record.value or b"") for record in records)
        seconds = DEADLINE_SECONDS + size // _SLOWEST_BYTES_A_SECOND
        async with self._connection.use(seconds) as producer:
            acks: list[asyncio.Future[object]] = []
            try:
                for record in records:
                    acks.append(await _send(producer, record))
                outcomes = await asyncio.gather(*acks, return_exceptions=True)
            finally:
                for ack in acks:
                    ack.cancel()
            for outcome in outcomes:
                if isinstance(outcome, BaseException) and not isinstance(outcome, refusals):
                    raise outcome
        return [index for index, outcome in enumerate(outcomes) if isinstance(outcome, refusals)]

    async def close(self) -> None:
        await self._connection.close()


def _create(settings: KafkaSettings) -> tuple[AIOKafkaProducer, AIOKafkaClient]:
    # Not an idempotent producer: ids already make a repeat harmless, and that one would hold on to
    # a failed write for ever.
    producer = AIOKafkaProducer(
        **client_options(settings),
        acks="all",
        max_request_size=MAX_RECORD_BYTES,
        max_batch_size=128 << 10,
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


async def _send(producer: AIOKafkaProducer, record: Record) -> "asyncio.Future[object]":
    ack: asyncio.Future[object]
    try:
        ack = await producer.send(record.topic, record.value, record.key, headers=record.headers)
    except MessageSizeTooLargeError as error:
        ack = asyncio.get_running_loop().create_future()
        ack.set_exception(error)
    return ack
