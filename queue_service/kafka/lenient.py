"""Read a batch in which a header's name is not UTF-8.

Brokers take such a record, but aiokafka raises on it and can't get past it, so one would stop all
of intake for good. It has no hook for this, so `install` replaces the class that its fetcher parses
with. Sound batches still go through its fast parser.
"""

from collections.abc import Iterator
from typing import Any

from aiokafka.consumer import fetcher
from aiokafka.errors import CorruptRecordException
from aiokafka.record.default_records import _DefaultRecordBatchPy
from aiokafka.record.memory_records import MemoryRecords

# A batch starts with its first offset, and then the length of the rest.
_LENGTH = slice(8, 12)


def install() -> None:
    fetcher.MemoryRecords = _Batches


class _Batches:
    def __init__(self, data: bytes) -> None:
        self._fast = MemoryRecords(data)
        self._rest = memoryview(data)
        self.has_next = self._fast.has_next
        self.size_in_bytes = self._fast.size_in_bytes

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
        try:
            return iter(list(self._fast))
        except (UnicodeDecodeError, CorruptRecordException):
            slow = iter(_DefaultRecordBatchPy(self._raw))
            vars(slow)["_buffer"] = _Forgiving(vars(slow)["_buffer"])
            return iter(list(slow))


class _Forgiving(bytearray):
    def __getitem__(self, place: Any) -> Any:
        part = super().__getitem__(place)
        return _Forgiving(part) if isinstance(place, slice) else part

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)
