"""Intake moves records from Kafka into the ledger.

`api/submit.py`, or a user's own producer, wrote the records. `Intake` runs one `TopicIntake` per
topic, so a flood on one topic never delays another. Each repeats these steps:

1. Read a group of records, from the offsets that the ledger has stored, within any rate limit.
2. Decode each record into a request.
3. Write the records that hold no request to the dead-letter topic.
4. Admit the requests and store the new offsets, in one statement.
5. Pause the topic if it is a source whose tenant's backlog is full.

Next, `consumers/replica/replica.py` claims the requests from the ledger.
"""

import asyncio
import math
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import structlog
from aiokafka import ConsumerRecord

from queue_service.acceptance.rules import accept, accept_as_failed
from queue_service.base import strict_json
from queue_service.base.event_loop import cooperative
from queue_service.consumers.intake.offsets import find_starts
from queue_service.consumers.intake.throttle import Throttle
from queue_service.consumers.intake.topics import OffsetMonitor, commit_for_monitors, keep_topics
from queue_service.consumers.periodic import POLL_SECONDS, retry
from queue_service.kafka import records
from queue_service.kafka.dead_letters import raw_header_key, with_replay_headers
from queue_service.kafka.errors import KafkaUnavailableError
from queue_service.kafka.reader import PartitionReader, open_reader
from queue_service.kafka.record_batches import Unreadable
from queue_service.kafka.records import NotARequestError, read_accepted
from queue_service.kafka.sources import Source, arrival_of
from queue_service.kafka.topics import OffsetClient
from queue_service.kafka.writer import Writer
from queue_service.ledger.db.database import GROUP_BYTES, Database
from queue_service.ledger.queue import admission
from queue_service.protocol import traceparent
from queue_service.protocol.envelope import (
    RefusedError,
    check_size,
    is_meant_as_request,
    with_header_key,
)
from queue_service.protocol.offsets import Partition, Position
from queue_service.protocol.request import Request
from queue_service.settings import Settings
from queue_service.settings.sources import DEFAULT_TENANT

HOLD_SECONDS = 30
CONFIRM_SECONDS = 5
"""How often an idle intake verifies that the ledger still has what it admitted."""

DeadLetter = tuple[ConsumerRecord, str]
"""A record that holds no request, and the reason."""

log = structlog.get_logger()


class Intake:
    """The intake role: reads every topic, and runs the background tasks that they share."""

    def __init__(self, settings: Settings, database: Database, index: int = 0) -> None:
        self._kafka = settings.kafka
        self._ours = [*settings.kafka.topics, *settings.results_topics]
        topics = settings.read_topics
        self._offset_client = OffsetClient(settings.kafka, topics)
        self._monitor = OffsetMonitor(self._offset_client)
        self._topics = [
            TopicIntake(settings, database, topic, index, self._monitor) for topic in topics
        ]

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._monitor.run())
                tasks.create_task(keep_topics(self._kafka, self._ours))
                tasks.create_task(commit_for_monitors(self._kafka, self._admitted))
                for topic in self._topics:
                    tasks.create_task(topic.run())
        finally:
            await self._offset_client.close()

    def _admitted(self) -> dict[Partition, int]:
        return {at: offset for topic in self._topics for at, offset in topic.admitted.items()}


class TopicIntake:
    """Reads one topic's partitions whose number, modulo the count of intakes, is `index`."""

    def __init__(
        self, settings: Settings, database: Database, topic: str, index: int, monitor: OffsetMonitor
    ) -> None:
        self.admitted: dict[Partition, int] = {}
        self._settings = settings
        self._database = database
        self._topic = topic
        self._index = index
        self._monitor = monitor
        self._writer = Writer(settings.kafka)
        self._source = Source(source, settings) if (source := settings.source(topic)) else None
        is_api_topic = topic in settings.kafka.api_topics
        self._throttle = None if is_api_topic else Throttle(settings, database, topic)
        self._reopen_at = math.inf
        self._stored: dict[Partition, Position] = {}
        self._confirm_at = 0.0

    async def run(self) -> None:
        try:
            while True:
                await retry(f"intake of {self._topic}", self._read_topic)
        finally:
            await self._writer.close()

    async def _read_topic(self) -> None:
        """Read from the ledger's offsets until the topic or a leader changes, or a step fails."""
        found = await find_starts(self._topic, self._settings, self._database, self._monitor)
        if not (starts := self._mine(found)):
            await asyncio.sleep(POLL_SECONDS)
            return
        self._reopen_at, self._stored, found_at = math.inf, {}, time.monotonic()
        offsets = {partition: start.offset for partition, start in starts.items()}
        async with open_reader(self._settings.kafka, offsets) as reader:
            if self._throttle:
                await self._throttle.apply(reader)
            # A recreated topic or a new leader is detected within seconds. Starting over finds
            # where to read the new log, and leaves behind any fetch that waits for a lost broker.
            while _logs(ends := await self._ends(found_at)) == _logs(starts):
                if await reader.is_stalled(ends):
                    raise KafkaUnavailableError("reading has stalled")
                if time.monotonic() > self._reopen_at:
                    return
                if self._throttle:
                    await self._throttle.apply_if_due(reader)
                until = time.monotonic() + POLL_SECONDS
                while (wait := until - time.monotonic()) > 0:
                    throttle = self._throttle
                    group = await (throttle.read(reader, wait) if throttle else reader.read(wait))
                    if await self._has_new_leader(reader, starts):
                        return
                    await self._process(group, reader, starts)

    async def _has_new_leader(
        self, reader: PartitionReader, starts: Mapping[Partition, Position]
    ) -> bool:
        """Whether records came from a later leader, in whose log our offsets may skip some."""
        return any(
            start.epoch is not None and reader.epochs.get(at, -1) > start.epoch
            for at, start in starts.items()
        ) and _logs(await self._ends(time.monotonic())) != _logs(starts)

    async def _process(
        self,
        group: list[ConsumerRecord],
        reader: PartitionReader,
        starts: Mapping[Partition, Position],
    ) -> None:
        """Run steps 2 to 5 for one group of records."""
        if group:
            self._monitor.pace.mark_active()
        requests, dead_letters = await self._decode_group(group, reader)
        try:
            await self._write_dead_letters(dead_letters)
        except KafkaUnavailableError as error:
            self._hold_partitions(dead_letters, reader, error)
        await self._store(requests, reader, starts)
        if group and self._throttle:
            await self._throttle.apply(reader)

    async def _decode_group(
        self, group: list[ConsumerRecord], reader: PartitionReader
    ) -> tuple[list[Request], list[DeadLetter]]:
        """Split records into requests and dead letters."""
        requests: list[Request] = []
        dead_letters, held, size = [], set(), 0
        async for record in cooperative(group):
            if size >= GROUP_BYTES:  # A template can expand a record far beyond its fetched size.
                await admission.admit(self._database, requests, {})
                requests, size = [], 0
            partition = (record.topic, record.partition)
            if partition in held:
                continue
            if isinstance(record.value, Unreadable):
                log.error(
                    "a Kafka record batch can't be read",
                    partition=partition,
                    why=record.value.reason,
                )
                dead_letters.append((replace(record, value=None), record.value.reason))
                continue
            try:
                requests.append(self._decode(record))
                size += len(requests[-1].body or b"")
            except records.NotARequestError as error:
                dead_letters.append((record, str(error)))
            except records.NewerVersionError as error:
                log.error("a partition waits for an upgrade", partition=partition, why=str(error))
                reader.hold_at(partition, record.offset)
                held.add(partition)
            except Exception as error:
                # A bug of ours, which the same record would trigger again on every restart.
                log.exception("a record can't be read", partition=partition, offset=record.offset)
                dead_letters.append((record, f"The service can't read it: {type(error).__name__}."))
        return requests, dead_letters

    def _decode(self, record: ConsumerRecord) -> Request:
        return self._source.request(record) if self._source else decode(record, self._settings)

    async def _write_dead_letters(self, dead_letters: list[DeadLetter]) -> None:
        if not dead_letters:
            return
        kafka = self._settings.kafka
        whole = [
            with_replay_headers(records.dead_letter(r, why, kafka), r) for r, why in dead_letters
        ]
        too_large = [dead_letters[index] for index in await self._writer.write(whole)]
        short = [
            with_replay_headers(records.short_dead_letter(r, why, kafka), r) for r, why in too_large
        ]
        await self._writer.write(short)
        log.warning("records went to the dead letters", topic=self._topic, count=len(dead_letters))

    def _hold_partitions(
        self, dead_letters: list[DeadLetter], reader: PartitionReader, cause: Exception
    ) -> None:
        """Hold the partitions whose dead letters can't be written. Other partitions continue."""
        topic = self._settings.kafka.dead_letters_topic
        log.error("dead letters can't be written", topic=topic, cause=str(cause))
        for record, _ in reversed(dead_letters):
            reader.hold_at((record.topic, record.partition), record.offset)
        self._reopen_at = min(self._reopen_at, time.monotonic() + HOLD_SECONDS)

    async def _store(
        self, requests: list[Request], reader: PartitionReader, starts: Mapping[Partition, Position]
    ) -> None:
        """Admit requests together with the reader's offsets."""
        offsets = await reader.offsets()
        positions = {
            at: Position(starts[at].generation, offset, starts[at].epoch)
            for at, offset in offsets.items()
        }
        if requests or positions != self._stored or time.monotonic() > self._confirm_at:
            await admission.admit(self._database, requests, positions, self._stored)
            self._confirm_at = time.monotonic() + CONFIRM_SECONDS
        self._stored, self.admitted = positions, offsets

    async def _ends(self, since: float) -> dict[Partition, Position]:
        return self._mine((await self._monitor.latest(since)).of(self._topic))

    def _mine(self, positions: Mapping[Partition, Position]) -> dict[Partition, Position]:
        intakes = self._settings.workers.intakes
        return {at: to for at, to in positions.items() if at[1] % intakes == self._index}


def decode(record: ConsumerRecord, settings: Settings) -> Request:
    """Return a record's request, valid or not. Raise `NotARequestError` if it holds none."""
    if record.topic in settings.kafka.api_topics:
        return read_accepted(record.value, traceparent.of_record(record.headers))
    document = _parse(record)
    keyed = with_header_key(document, raw_header_key(record))
    arrival = arrival_of(record, DEFAULT_TENANT)
    try:
        check_size(len(record.value))
        return accept(keyed, arrival, settings)
    except RefusedError as refusal:
        if not is_meant_as_request(document):
            raise NotARequestError(str(refusal)) from None
        return accept_as_failed(keyed, arrival, settings, refusal)


def _parse(record: ConsumerRecord) -> Any:
    if record.value is None:
        raise NotARequestError("The record has no value.")
    try:
        return strict_json.loads(record.value)
    except strict_json.NotJsonError as error:
        raise NotARequestError(str(error)) from None


def _logs(positions: Mapping[Partition, Position]) -> dict[Partition, tuple[str, int | None]]:
    """Which log each position is in."""
    return {at: (position.generation, position.epoch) for at, position in positions.items()}
