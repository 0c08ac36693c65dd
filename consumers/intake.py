"""Intake moves records from Kafka into the ledger as fast as they come."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress

import structlog
from aiokafka import ConsumerRecord

from queue_service.acceptance import Request
from queue_service.consumers.decoding import decode
from queue_service.consumers.pacing import POLL_SECONDS, keep_trying
from queue_service.kafka import records
from queue_service.kafka.connection import KafkaUnavailableError
from queue_service.kafka.reader import Committer, Reader, open_reader
from queue_service.kafka.topics import Partition, Position, Surveyor, create_topics
from queue_service.kafka.writer import Writer
from queue_service.ledger import admission
from queue_service.ledger.database import Database
from queue_service.settings import Settings

log = structlog.get_logger()


class Intake:
    """Reads every partition whose number, modulo the count of intakes, is `index`."""

    def __init__(self, settings: Settings, database: Database, index: int = 0) -> None:
        self._settings = settings
        self._database = database
        self._index = index
        self._surveyor = Surveyor(settings.kafka)
        self._writer = Writer(settings.kafka)
        self._admitted: dict[Partition, int] = {}

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._commit_for_monitors())
                while True:
                    await keep_trying("intake", self._follow)
        finally:
            await self._surveyor.close()
            await self._writer.close()

    async def _follow(self) -> None:
        """Read on from the ledger's positions, until the topics change or something fails."""
        starts = await self._find_starts()
        if not starts:
            await asyncio.sleep(POLL_SECONDS)
            return
        generations = _generations(starts)
        offsets = {partition: start.offset for partition, start in starts.items()}
        async with open_reader(self._settings.kafka, offsets) as reader:
            # A topic made anew is seen within a second. What was read of it by then is read again.
            while _generations(ends := self._mine(await self._surveyor.ends())) == generations:
                if await reader.is_stalled(ends):
                    raise KafkaUnavailableError("reading has stalled, or a transaction is open")
                until = time.monotonic() + POLL_SECONDS
                while (wait := until - time.monotonic()) > 0:
                    await self._admit(await reader.read(wait), reader, generations)

    async def _admit(
        self, group: list[ConsumerRecord], reader: Reader, generations: Mapping[Partition, str]
    ) -> None:
        requests, letters = self._sort(group, reader)
        await self._bury(letters)
        offsets = await reader.offsets()
        positions = {at: Position(generations[at], offset) for at, offset in offsets.items()}
        await admission.admit(self._database, requests, positions)
        self._admitted = offsets

    def _sort(
        self, group: list[ConsumerRecord], reader: Reader
    ) -> tuple[list[Request], list[tuple[ConsumerRecord, str]]]:
        requests, letters, held = [], [], set()
        for record in group:
            partition = (record.topic, record.partition)
            if partition in held:
                continue
            try:
                requests.append(decode(record, self._settings))
            except records.NotARequestError as error:
                letters.append((record, str(error)))
            except records.NewerVersionError as error:
                log.error("a partition waits for an upgrade", partition=partition, why=str(error))
                reader.hold_at(partition, record.offset)
                held.add(partition)
        return requests, letters

    async def _bury(self, letters: list[tuple[ConsumerRecord, str]]) -> None:
        if not letters:
            return
        kafka = self._settings.kafka
        too_large = await self._writer.write([records.dead_letter(*x, kafka) for x in letters])
        await self._writer.write([records.short_dead_letter(*letters[i], kafka) for i in too_large])
        log.warning("records went to the dead letters", count=len(letters))

    async def _find_starts(self) -> dict[Partition, Position]:
        kafka = self._settings.kafka
        ends = await self._surveyor.ends()
        if missing := set(kafka.intake_topics) - {topic for topic, _ in ends}:
            log.warning("topics are missing", topics=sorted(missing), create=kafka.create_topics)
            if kafka.create_topics:
                await create_topics(kafka)
        firsts = self._mine(await self._surveyor.starts())
        stored = await admission.read_positions(self._database)
        return {
            at: _resume(at, stored.get(at), first, ends.get(at)) for at, first in firsts.items()
        }

    async def _commit_for_monitors(self) -> None:
        """Apart from reading, so that trouble with Kafka's group coordinator can't hold it up."""
        committer = Committer(self._settings.kafka)
        try:
            while True:
                await asyncio.sleep(POLL_SECONDS)
                with suppress(KafkaUnavailableError):
                    await committer.commit(self._admitted)
        finally:
            await committer.close()

    def _mine(self, positions: Mapping[Partition, Position]) -> dict[Partition, Position]:
        intakes = self._settings.workers.intakes
        return {at: to for at, to in positions.items() if at[1] % intakes == self._index}


def _generations(positions: Mapping[Partition, Position]) -> dict[Partition, str]:
    return {partition: position.generation for partition, position in positions.items()}


def _resume(
    partition: Partition, stored: Position | None, first: Position, end: Position | None
) -> Position:
    """Where to read on. Going back too far is harmless, since a replay changes nothing."""
    if stored is None or end is None or stored.generation != first.generation:
        return first
    if stored.offset < first.offset:
        lost = first.offset - stored.offset
        log.error("Kafka deleted records before intake read them", partition=partition, lost=lost)
        return first
    if stored.offset > end.offset:
        log.error("Kafka's log is shorter than it was, and is read anew", partition=partition)
        return first
    return stored
