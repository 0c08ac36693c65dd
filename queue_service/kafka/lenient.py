"""Read the batches that brokers take, but that would stop all of intake for good.

aiokafka raises on a header's name that is not UTF-8, and can't get past it. And it expands a
compressed batch whole, though a few kilobytes can hold gigabytes. It has no hook for either, so
`install` replaces the class that its fetcher parses with. Sound batches still go through its fast
parser.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from aiokafka.consumer import fetcher
from aiokafka.errors import CorruptRecordException
from aiokafka.record.default_records import DefaultRecordBatch, _DefaultRecordBatchPy
from aiokafka.record.memory_records import MemoryRecords

from queue_service.kafka.expansion import ExpansionError, expand
from queue_service.protocol.limits import MAX_EXPANDED_BATCH_BYTES

_GROUP_BYTES = 16 << 20

# Places in a batch's header. The length is that of all that follows it.
_LENGTH = slice(8, 12)
_VERSION = 16
_CODEC, _CODEC_BITS = 22, 0b111
_HEADER_BYTES = 61

_expanded: ContextVar[int] = ContextVar("expanded", default=0)


class Unreadable(bytes):
    """The empty value of a record that stands for a whole batch."""

    reason: str


def install() -> None:
    fetcher.MemoryRecords = _Batches


@contextmanager
def one_group() -> Iterator[None]:
    """Within it, no batch is begun once enough has been expanded. The rest is fetched again."""
    token = _expanded.set(0)
    try:
        yield
    finally:
        _expanded.reset(token)


class _Batches:
    def __init__(self, data: bytes) -> None:
        self._fast = MemoryRecords(data)
        self._rest = memoryview(data)
        self.size_in_bytes = self._fast.size_in_bytes

    def has_next(self) -> bool:
        return _expanded.get() < _GROUP_BYTES and self._fast.has_next()

    def next_batch(self) -> "_Batch":
        end = _LENGTH.stop + int.from_bytes(self._rest[_LENGTH])
        raw, self._rest = self._rest[:end], self._rest[end:]
        return _Batch(self._fast.next_batch(), raw)


class _Batch:
    def __init__(self, fast: Any, raw: memoryview) -> None:
        self._fast = fast
        self._raw = raw

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fast, name)

    def __next__(self) -> Any:
        return next(self._fast)

    def __iter__(self) -> Iterator[Any]:
        if self._raw[_VERSION] < 2:
            return iter(list(self._fast))
        try:
            return _records(_uncompressed(self._raw))
        except ExpansionError:
            _expanded.set(_GROUP_BYTES)
            return iter([self._stand_in()])

    def _stand_in(self) -> SimpleNamespace:
        first, last = self._fast.base_offset, self._fast.next_offset - 1
        value = Unreadable()
        value.reason = (
            f"The compressed batch at offsets {first} to {last} expands beyond the limit of "
            f"{MAX_EXPANDED_BATCH_BYTES >> 20} MiB, or is damaged. None of its records was read."
        )
        times = {"timestamp": self._fast.max_timestamp, "timestamp_type": 0}
        return SimpleNamespace(offset=first, key=None, value=value, headers=(), checksum=0, **times)


def _uncompressed(raw: memoryview) -> bytes:
    if not (codec := raw[_CODEC] & _CODEC_BITS):
        return bytes(raw)
    body = expand(codec, raw[_HEADER_BYTES:])
    _expanded.set(_expanded.get() + len(body))
    header = bytearray(raw[:_HEADER_BYTES])
    header[_CODEC] ^= codec
    header[_LENGTH] = (_HEADER_BYTES - _LENGTH.stop + len(body)).to_bytes(4)
    return bytes(header) + body


def _records(batch: bytes) -> Iterator[Any]:
    try:
        yield from DefaultRecordBatch(batch)
    except (UnicodeDecodeError, CorruptRecordException):
        # From the batch's start: the fetcher skips the records that it has had.
        slow = iter(_DefaultRecordBatchPy(batch))
        vars(slow)["_buffer"] = _Forgiving(vars(slow)["_buffer"])
        yield from slow


class _Forgiving(bytearray):
    def __getitem__(self, place: Any) -> Any:
        part = super().__getitem__(place)
        return _Forgiving(part) if isinstance(place, slice) else part

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)
