"""Move one topic's records into the ledger as fast as they come."""

import asyncio
import math
import time
from collections.abc import Mapping
from dataclasses import replace

import structlog
from aiokafka import ConsumerRecord

from queue_service.acceptance import Request
from queue_service.consumers.decoding import decode
from queue_service.consumers.pacing import POLL_SECONDS, keep_trying
from queue_service.consumers.throttle import Throttle
from queue_service.kafka import records
from queue_service.kafka.connection import KafkaUnavailableError
from queue_service.kafka.lenient import Unreadable
from queue_service.kafka.letters import stamped
from queue_service.kafka.reader import Reader, open_reader
from queue_service.kafka.topics import Partition, Position, Surveyor
from queue_service.kafka.writer import Writer
from queue_service.ledger import admission
from queue_service.ledger.database import Database
from queue_service.settings import Settings
from queue_service.turns import in_turns

HOLD_SECONDS = 30

Letter = tuple[ConsumerRecord, str]
"""A record that is no request, and the reason."""

log = structlog.get_logger()


class TopicIntake:
    """Reads every partition whose number, modulo the count of intakes, is `index`."""

    def __init__(
        self, settings: Settings, database: Database, topic: str, index: int, surveyor: Surveyor
    ) -> None:
        self.admitted: dict[Partition, int] = {}
        self._settings = settings
        self._database = database
        self._topic = topic
        self._index = index
        self._surveyor = surveyor
        self._writer = Writer(settings.kafka)
        is_source = topic not in settings.kafka.api_topics
        self._throttle = Throttle(settings, database) if is_source else None
        self._reopen_at = math.inf

    async def run(self) -> None:
        try:
            while True:
                await keep_trying("intake", self._follow)
        finally:
            await self._writer.close()

    async def _follow(self) -> None:
        """Read on from the ledger's positions, until the topic changes or something fails."""
        starts = await self._find_starts()
        if not starts:
            await asyncio.sleep(POLL_SECONDS)
            return
        generations, self._reopen_at = _generations(starts), math.inf
        offsets = {partition: start.offset for partition, start in starts.items()}
        async with open_reader(self._settings.kafka, offsets) as reader:
            # A topic made anew is seen within a second. What was read of it by then is read again.
            while _generations(ends := self._mine(await self._surveyor.ends())) == generations:
                if await reader.is_stalled(ends):
                    raise KafkaUnavailableError("reading has stalled, or a transaction is open")
                if time.monotonic() > self._reopen_at:
                    return
                if self._throttle:
                    await self._throttle.apply(reader)
                until = time.monotonic() + POLL_SECONDS
                while (wait := until - time.monotonic()) > 0:
                    await self._admit(await reader.read(wait), reader, generations)

    async def _admit(
        self, group: list[ConsumerRecord], reader: Reader, generations: Mapping[Partition, str]
    ) -> None:
        requests, letters = await self._sort(group, reader)
        try:
            await self._bury(letters)
        except KafkaUnavailableError as error:
            self._hold(letters, reader, error)
        offsets = await reader.offsets()
        positions = {at: Position(generations[at], offset) for at, offset in offsets.items()}
        await admission.admit(self._database, requests, positions)
        self.admitted = offsets
        if group and self._throttle:
            await self._throttle.apply(reader)

    async def _sort(
        self, group: list[ConsumerRecord], reader: Reader
    ) -> tuple[list[Request], list[Letter]]:
        requests, letters, held = [], [], set()
        async for record in in_turns(group):
            partition = (record.topic, record.partition)
            if partition in held:
                continue
            if isinstance(record.value, Unreadable):
                log.error("a batch can't be read", partition=partition, why=record.value.reason)
                letters.append((replace(record, value=None), record.value.reason))
                continue
            try:
                requests.append(decode(record, self._settings))
            except records.NotARequestError as error:
                letters.append((record, str(error)))
            except records.NewerVersionError as error:
                log.error("a partition waits for an upgrade", partition=partition, why=str(error))
                reader.hold_at(partition, record.offset)
                held.add(partition)
            except Exception as error:
                # A fault of ours, which the same record would cause again at each restart.
                log.exception("a record can't be read", partition=partition, offset=record.offset)
                letters.append((record, f"The service can't read it: {type(error).__name__}."))
        return requests, letters

    async def _bury(self, letters: list[Letter]) -> None:
        if not letters:
            return
        kafka = self._settings.kafka
        whole = [stamped(records.dead_letter(r, why, kafka), r) for r, why in letters]
        too_large = [letters[index] for index in await self._writer.write(whole)]
        short = [stamped(records.short_dead_letter(r, why, kafka), r) for r, why in too_large]
        await self._writer.write(short)
        log.warning("records went to the dead letters", count=len(letters))

    def _hold(self, letters: list[Letter], reader: Reader, cause: Exception) -> None:
        """A dead letter is not dropped: its partition waits, and the others go on."""
        topic = self._settings.kafka.dead_letters_topic
        log.error("dead letters can't be written", topic=topic, cause=str(cause))
        for record, _ in reversed(letters):
            reader.hold_at((record.topic, record.partition), record.offset)
        self._reopen_at = min(self._reopen_at, time.monotonic() + HOLD_SECONDS)

    async def _find_starts(self) -> dict[Partition, Position]:
        ends = await self._surveyor.ends()
        firsts = self._mine(await self._surveyor.starts())
        stored = await admission.read_positions(self._database)
        return {
            at: _resume(at, stored.get(at), first, ends.get(at)) for at, first in firsts.items()
        }

    def _mine(self, positions: Mapping[Partition, Position]) -> dict[Partition, Position]:
        intakes = self._settings.workers.intakes
        mine = (self._topic, self._index)
        return {at: to for at, to in positions.items() if (at[0], at[1] % intakes) == mine}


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
