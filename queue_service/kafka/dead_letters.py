"""Dead letters: records that made no request, with headers that say where each came from."""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Self

from aiokafka import ConsumerRecord

from queue_service.base import strict_json, wording
from queue_service.kafka.records import Headers, Record
from queue_service.protocol.envelope import salvage_options, with_header_key

KEY_HEADER = "Idempotency-Key"
REPLAY_HEADER = "qs-replay"

# Less than a truncated letter keeps, so that it has the same mark as the whole record.
_MARKED_BYTES = 16 << 10
_NUMBER = "[0-9]{1,18}"
_LAST_SECOND = 253_402_300_799


@dataclass(frozen=True, slots=True, order=True)
class DeadLetterId:
    """A dead letter's partition and offset, so that finding it takes no search."""

    partition: int
    offset: int

    def __str__(self) -> str:
        return f"{self.partition}-{self.offset}"

    @classmethod
    def parse(cls, text: str) -> Self | None:
        found = re.fullmatch(f"({_NUMBER})-({_NUMBER})", text)
        return cls(int(found[1]), int(found[2])) if found else None


@dataclass(frozen=True, slots=True)
class Origin:
    """Where the original record is."""

    topic: str
    partition: int
    offset: int

    def __str__(self) -> str:
        return f"{self.topic}/{self.partition}/{self.offset}"


@dataclass(frozen=True, slots=True)
class DeadLetter:
    """A dead letter. Anyone who can write the topic can make one, so every field is checked."""

    record: ConsumerRecord

    @property
    def id(self) -> DeadLetterId:
        return DeadLetterId(self.record.partition, self.record.offset)

    @property
    def time(self) -> datetime:
        return datetime.fromtimestamp(min(max(self.record.timestamp, 0) / 1000, _LAST_SECOND), UTC)

    @property
    def reason(self) -> str:
        return wording.one_line(self._header("qs-reason"), 300)

    @property
    def is_truncated(self) -> bool:
        return self._header("qs-truncated") == b"true"

    @property
    def origin(self) -> Origin | None:
        place = b"/".join(map(self._header, ("qs-topic", "qs-partition", "qs-offset")))
        pattern = f"([A-Za-z0-9._-]{{1,249}})/({_NUMBER})/({_NUMBER})"
        found = re.fullmatch(pattern, place.decode(errors="replace"))
        return Origin(found[1], int(found[2]), int(found[3])) if found else None

    @property
    def mark(self) -> str:
        """A hash that is the same for all dead letters of one original record."""
        return _mark(self.origin or self.id, self._header("qs-timestamp"), self.record.value)

    @property
    def header_key(self) -> str:
        """The idempotency key that a replay has in its header."""
        return header_key(self.record) or f"dead-letter:{self.mark}"

    @property
    def replay_mark(self) -> str:
        """The `qs-replay` header of a replay to a source. A replay's dead letter keeps it."""
        return replay_mark(self.record) or self.mark

    def is_about(self, record: ConsumerRecord) -> bool:
        """Whether `record` is the original. A recreated topic has others at the same offsets."""
        time = self._header("qs-timestamp") and b"%d" % record.timestamp
        origin = Origin(record.topic, record.partition, record.offset)
        return _mark(origin, time, record.value) == self.mark

    def _header(self, name: str) -> bytes:
        return next((value or b"" for key, value in self.record.headers if key == name), b"")


def with_replay_headers(letter: Record, origin: ConsumerRecord) -> Record:
    """Add the headers that a replay needs, even where the letter is truncated."""
    headers = [*letter.headers, ("qs-timestamp", b"%d" % origin.timestamp)]
    if mark := replay_mark(origin):
        headers.append((REPLAY_HEADER, mark.encode()))
    if (key := header_key(origin)) and not any(map(_is_key, headers)):
        headers.append((KEY_HEADER, key.encode()))
    return replace(letter, headers=headers)


def replay_mark(record: ConsumerRecord) -> str | None:
    marks = (value for name, value in record.headers if name == REPLAY_HEADER and value)
    return next((mark[:64].decode(errors="replace") for mark in marks), None)


def raw_header_key(record: ConsumerRecord) -> bytes | None:
    return next((header[1] for header in record.headers if _is_key(header) and header[1]), None)


def header_key(record: ConsumerRecord) -> str | None:
    """The idempotency key in a record's headers, if it is valid."""
    return salvage_options(with_header_key({}, raw_header_key(record))).idempotency_key


def field_key(value: bytes | None) -> str | None:
    """The idempotency key in a value, which wins over that of a header."""
    if value and b"idempotency_key" in value:
        with suppress(strict_json.NotJsonError):
            if isinstance(document := strict_json.loads(value), dict):
                return salvage_options(document).idempotency_key
    return None


def own_headers(record: ConsumerRecord, key: str) -> Headers:
    """The headers that the record's writer gave it, with `key` as the idempotency key."""
    kept = [h for h in record.headers if not h[0].startswith("qs-") and not _is_key(h)]
    return [*kept, (KEY_HEADER, key.encode())]


def marked_headers(record: ConsumerRecord, mark: str) -> Headers:
    """All the headers that the record's writer gave it, and the mark of a replay to a source."""
    kept = [header for header in record.headers if not header[0].startswith("qs-")]
    return [*kept, (REPLAY_HEADER, mark.encode())]


def _is_key(header: tuple[str, bytes | None]) -> bool:
    return header[0].lower() == KEY_HEADER.lower()


def _mark(place: object, time: bytes, value: bytes | None) -> str:
    parts = (str(place).encode(), time, (value or b"")[:_MARKED_BYTES])
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:32]
