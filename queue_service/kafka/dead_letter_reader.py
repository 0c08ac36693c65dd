"""Read the dead letters as they were at one moment. Only `every` scans the whole topic."""

import heapq
import itertools
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import datetime

from aiokafka import ConsumerRecord

from queue_service.base import wording
from queue_service.kafka.dead_letters import DeadLetter, DeadLetterId, Origin, field_key
from queue_service.kafka.reader import MAX_GROUP_RECORDS, PartitionReader, open_reader
from queue_service.kafka.topics import OffsetClient
from queue_service.protocol.offsets import Partition
from queue_service.settings import KafkaSettings

LOOK_BACK = 2 * MAX_GROUP_RECORDS
"""How far before a page we look for earlier copies. After a crash, intake repeats one group."""

PAGE_SECONDS = 10
PREVIEW_CHARACTERS = 120
_FIRST_STEP = 16


class DeadLetterNotFoundError(Exception):
    """A dead letter or its original record was not found. The message says which."""


@dataclass(frozen=True, slots=True)
class DeadLetterSummary:
    """A letter without its value, which can have megabytes."""

    id: DeadLetterId
    time: datetime
    origin: Origin | None
    reason: str
    preview: str | None
    is_truncated: bool
    idempotency_key: str
    replay_mark: str


class DeadLetterReader:
    """Looks up and lists dead letters, and fetches the originals of truncated ones."""

    def __init__(self, topic: str, reader: PartitionReader, spans: dict[Partition, range]) -> None:
        self._topic = topic
        self._reader = reader
        self._spans = spans

    def has_topic(self, topic: str) -> bool:
        return (topic, 0) in self._spans

    async def get(self, letter_id: DeadLetterId) -> DeadLetter:
        if record := await self._record(Origin(self._topic, letter_id.partition, letter_id.offset)):
            return DeadLetter(record)
        raise DeadLetterNotFoundError(f"{self._topic} has no letter {letter_id}.")

    async def original(self, letter: DeadLetter) -> ConsumerRecord:
        """The letter's record, which is fetched from its origin if the letter is truncated."""
        if not letter.is_truncated:
            return letter.record
        if (
            letter.origin
            and (found := await self._record(letter.origin))
            and letter.is_about(found)
        ):
            return found
        raise DeadLetterNotFoundError(
            f"The letter is truncated, and Kafka no longer has {letter.origin}."
        )

    async def every(self) -> AsyncIterator[list[DeadLetter]]:
        """Yield, in groups, all that were written before this reader was opened."""
        for partition, offset in self._ends().items():
            at = (self._topic, partition)
            async for group in self._reader.between(at, self._spans[at].start, offset):
                yield [DeadLetter(record) for record in group]

    async def page(
        self, limit: int, after: Sequence[DeadLetterId] | None = None
    ) -> tuple[list[DeadLetterSummary], list[DeadLetterId]]:
        """Newest first, and the `after` of the next page: an offset in each partition with more."""
        ends = self._ends()
        if after is not None:
            ends = {p: min(o, ends[p]) for p, o in map(_place, after) if p in ends}
        found: list[DeadLetterSummary] = []
        seen: dict[int, tuple[int, int]] = {}
        for partition, end in ends.items():
            summaries, start = await self._before(partition, end, limit, PAGE_SECONDS / len(ends))
            seen[partition] = (len(summaries), start)
            newest = heapq.merge(found, summaries, key=lambda s: s.time, reverse=True)
            found = list(itertools.islice(newest, limit))
        for partition, (count, start) in seen.items():
            shown = [s.id.offset for s in found if s.id.partition == partition]
            ends[partition] = start if len(shown) == count else min(shown, default=ends[partition])
        rest = [
            DeadLetterId(p, o) for p, o in ends.items() if o > self._spans[self._topic, p].start
        ]
        return found, rest

    async def _before(
        self, partition: int, end: int, limit: int, seconds: float
    ) -> tuple[list[DeadLetterSummary], int]:
        """The first copies of the letters before `end`, newest first, and where they begin."""
        at, until = (self._topic, partition), time.monotonic() + seconds
        firsts: dict[str, DeadLetterSummary] = {}
        step = _FIRST_STEP
        while end > self._spans[at].start and len(firsts) < limit + LOOK_BACK:
            start = max(end - step, self._spans[at].start)
            earlier: dict[str, DeadLetterSummary] = {}
            async for group in self._reader.between(at, start, end):
                for letter in map(DeadLetter, group):
                    earlier.setdefault(letter.mark, _summary(letter))
            firsts |= earlier
            end, step = start, min(2 * step, MAX_GROUP_RECORDS)
            if time.monotonic() > until:
                break
        return sorted(firsts.values(), key=lambda summary: summary.id, reverse=True), end

    async def _record(self, place: Origin) -> ConsumerRecord | None:
        at, found = (place.topic, place.partition), []
        if place.offset in self._spans.get(at, ()):
            async for group in self._reader.between(at, place.offset, place.offset + 1):
                found += group
        return found[0] if found else None

    def _ends(self) -> dict[int, int]:
        spans = sorted(self._spans.items(), key=lambda item: item[0])
        return {index: span.stop for (topic, index), span in spans if topic == self._topic and span}


@asynccontextmanager
async def open_dead_letters(
    settings: KafkaSettings, sources: Sequence[str] = ()
) -> AsyncIterator[DeadLetterReader]:
    topic = settings.dead_letters_topic
    offset_client = OffsetClient(settings, [topic, *settings.intake_topics, *sources])
    try:
        starts, ends = await offset_client.starts(), await offset_client.committed_ends()
    finally:
        await offset_client.close()
    if not (starts.of(topic) and ends.of(topic)):
        raise DeadLetterNotFoundError(
            f"Kafka has no topic {topic}. Check the setting kafka.topic_prefix."
        )
    # An origin topic that can't be read affects only the letters that need it.
    topics = starts.found.keys() & ends.found.keys()
    spans = {
        at: range(starts.of(name)[at].offset, ends.of(name)[at].offset)
        for name in topics
        for at in starts.of(name).keys() & ends.of(name).keys()
    }
    async with open_reader(settings, {at: span.stop for at, span in spans.items()}) as reader:
        for name in topics:
            reader.set_paused(name, True)
        yield DeadLetterReader(topic, reader, spans)


def _place(letter_id: DeadLetterId) -> tuple[int, int]:
    return letter_id.partition, letter_id.offset


def _summary(letter: DeadLetter) -> DeadLetterSummary:
    value = letter.record.value
    return DeadLetterSummary(
        letter.id,
        letter.time,
        letter.origin,
        letter.reason,
        None if value is None else wording.one_line(value, PREVIEW_CHARACTERS),
        letter.is_truncated,
        field_key(value) or letter.header_key,
        letter.replay_mark,
    )
