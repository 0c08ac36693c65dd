"""Result records, and the return address that copies a source record's key and headers to them."""

import io
from dataclasses import replace
from typing import Any

import orjson

from queue_service.kafka.records import Headers, Record
from queue_service.protocol import traceparent

MAX_RETURN_ADDRESS_BYTES = 64 << 10
TRUNCATED_HEADER = "qs-truncated"

_VERSION = b"\x01"
_NULL = -1


def return_address(key: bytes | None, headers: Headers) -> bytes:
    """A version, then the key and each header's name and value, each after its length."""
    parts = [key, *(part for name, value in headers for part in (name.encode(), value))]
    return _VERSION + b"".join(
        (_NULL if part is None else len(part)).to_bytes(4, signed=True) + (part or b"")
        for part in parts
    )


def is_readable(address: bytes | None) -> bool:
    """False if a later release wrote it. The result then waits for that release's delivery."""
    return address is None or address.startswith(_VERSION)


def result_record(status: dict[str, Any], topic: str, address: bytes | None) -> Record:
    key, headers = (status["id"].encode(), []) if address is None else _read_address(address)
    return Record(topic, key, orjson.dumps(status), headers)


def short_result_record(status: dict[str, Any], topic: str, address: bytes | None) -> Record:
    """For a status too large for the topic. The API still has all of it."""
    record = result_record(status | {"text": None, "response": None}, topic, address)
    return replace(record, headers=[*record.headers, (TRUNCATED_HEADER, b"true")])


def in_trace(record: Record, parent: str | None) -> Record:
    """The record with `parent` in place of any `traceparent` that its source's record had."""
    if parent is None or parent == traceparent.of_record(record.headers):
        return record
    others = [header for header in record.headers if header[0].lower() != traceparent.HEADER]
    return replace(record, headers=others + traceparent.for_record(parent))


def _read_address(address: bytes) -> tuple[bytes | None, Headers]:
    stream, parts = io.BytesIO(address.removeprefix(_VERSION)), []
    while prefix := stream.read(4):
        length = int.from_bytes(prefix, signed=True)
        parts.append(None if length == _NULL else stream.read(length))
    names = [(name or b"").decode() for name in parts[1::2]]
    return parts[0], list(zip(names, parts[2::2], strict=True))
