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
from queue_service.consumers.lookout import Lookout
from queue_service.consumers.pacing import POLL_SECONDS, keep_trying
from queue_service.consumers.starting import find_starts
from queue_service.consumers.throttle import Throttle
from queue_service.kafka import records
from queue_service.kafka.connection import KafkaUnavailableError
from queue_service.kafka.lenient import Unreadable
from queue_service.kafka.letters import stamped
from queue_service.kafka.reader import Reader, open_reader
from queue_service.kafka.sources import Source
from queue_service.kafka.topics import Partition, Position
from queue_service.kafka.writer import Writer
from queue_service.ledger import admission
from queue_service.ledger.database import GROUP_BYTES, Database
from queue_service.settings import Settings
from queue_service.turns import in_turns

HOLD_SECONDS = 30
CONFIRM_SECONDS = 5
"""How often an idle intake makes sure that the ledger still has what it admitted."""

Letter = tuple[ConsumerRecord, str]
"""A record that is no request, and the reason."""

log = structlog.get_logger()


class TopicIntake:
    """Reads every partition whose number, modulo the count of intakes, is `index`."""

    def __init__(
        self, settings: Settings, database: Database, topic: str, index: int, lookout: Lookout
    ) -> None:
        self.admitted: dict[Partition, int] = {}
        self._settings = settings
        self._database = database
        self._topic = topic
        self._index = index
        self._lookout = lookout
        self._writer = Writer(settings.kafka)
        self._source = Source(source, settings) if (source := settings.source(topic)) else None
        is_promised = topic in settings.kafka.api_topics
        self._throttle = None if is_promised else Throttle(settings, database, topic)
        self._reopen_at = math.inf
        self._stored: dict[Partition, Position] = {}
        self._confirm_at = 0.0

    async def run(self) -> None:
        try:
            while True:
                await keep_trying(f"intake of {self._topic}", self._follow)
        finally:
            await self._writer.close()

    async def _follow(self) -> None:
        """Read on from the ledger's positions, until the topic changes or something fails."""
        found = await find_starts(self._topic, self._settings, self._database, self._lookout)
        if not (starts := self._mine(found)):
            await asyncio.sleep(POLL_SECONDS)
            return
        generations, self._reopen_at, found_at = _generations(starts), math.inf, time.monotonic()
        self._stored = {}
        offsets = {partition: start.offset for partition, start in starts.items()}
        async with open_reader(self._settings.kafka, offsets) as reader:
            # A topic made anew is seen within a second. What was read of it by then is read again.
            while _generations(ends := await self._ends(found_at)) == generations:
                if await reader.is_stalled(ends):
                    raise KafkaUnavailableError("reading has stalled")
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
        if requests or positions != self._stored or time.monotonic() > self._confirm_at:
            await admission.admit(self._database, requests, positions, self._stored)
            self._confirm_at = time.monotonic() + CONFIRM_SECONDS
        self._stored, self.admitted = positions, offsets
        if group and self._throttle:
            await self._throttle.apply(reader)

    async def _sort(
        self, group: list[ConsumerRecord], reader: Reader
    ) -> tuple[list[Request], list[Letter]]:
        requests: list[Request] = []
        letters, held, size = [], set(), 0
        async for record in in_turns(group):
            if size >= GROUP_BYTES:  # A template can make far more of a record than was fetched.
                await admission.admit(self._database, requests, {})
                requests, size = [], 0
            partition = (record.topic, record.partition)
            if partition in held:
                continue
            if isinstance(record.value, Unreadable):
                log.error("a batch can't be read", partition=partition, why=record.value.reason)
                letters.append((replace(record, value=None), record.value.reason))
                continue
            try:
                requests.append(self._decode(record))
                size += len(requests[-1].body or b"")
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

    def _decode(self, record: ConsumerRecord) -> Request:
        return self._source.request(record) if self._source else decode(record, self._settings)

    async def _bury(self, letters: list[Letter]) -> None:
        if not letters:
            return
        kafka = self._settings.kafka
        whole = [stamped(records.dead_letter(r, why, kafka), r) for r, why in letters]
        too_large = [letters[index] for index in await self._writer.write(whole)]
        short = [stamped(records.short_dead_letter(r, why, kafka), r) for r, why in too_large]
        await self._writer.write(short)
        log.warning("records went to the dead letters", topic=self._topic, count=len(letters))

    def _hold(self, letters: list[Letter], reader: Reader, cause: Exception) -> None:
        """A dead letter is not dropped: its partition waits, and the others go on."""
        topic = self._settings.kafka.dead_letters_topic
        log.error("dead letters can't be written", topic=topic, cause=str(cause))
        for record, _ in reversed(letters):
            reader.hold_at((record.topic, record.partition), record.offset)
        self._reopen_at = min(self._reopen_at, time.monotonic() + HOLD_SECONDS)

    async def _ends(self, since: float) -> dict[Partition, Position]:
        return self._mine((await self._lookout.survey(since)).of(self._topic))

    def _mine(self, positions: Mapping[Partition, Position]) -> dict[Partition, Position]:
        intakes = self._settings.workers.intakes
        return {at: to for at, to in positions.items() if at[1] % intakes == self._index}


def _generations(positions: Mapping[Partition, Position]) -> dict[Partition, str]:
    return {partition: position.generation for partition, position in positions.items()}
