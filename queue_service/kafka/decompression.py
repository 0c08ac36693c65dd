"""Decompress a record batch, up to a limit. Brokers check only its compressed size."""

import gzip
import io
import mmap
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import cramjam

from queue_service.protocol.limits import MAX_EXPANDED_BATCH_BYTES

_JAVA_SNAPPY = b"\x82SNAPPY\0"
_JAVA_SNAPPY_HEADER_BYTES = 16


class DecompressionError(Exception):
    """The data expands beyond the limit, or is damaged. Not every codec says which."""


def decompress(codec: int, data: memoryview) -> bytes:
    """`codec` is Kafka's number for it."""
    try:
        expanded = _CODECS[codec](data)
    except (cramjam.DecompressionError, zlib.error, OSError, EOFError, KeyError) as error:
        raise DecompressionError from error
    if len(expanded) > MAX_EXPANDED_BATCH_BYTES:
        raise DecompressionError
    return expanded


def _gzip(data: memoryview) -> bytes:
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
        return file.read(MAX_EXPANDED_BATCH_BYTES + 1)


def _snappy(data: memoryview) -> bytes:
    expanded = bytearray()
    for block in _snappy_blocks(data):
        if len(expanded) + cramjam.snappy.decompress_raw_len(block) > MAX_EXPANDED_BATCH_BYTES:
            raise DecompressionError
        expanded += cramjam.snappy.decompress_raw(block)
    return bytes(expanded)


def _snappy_blocks(data: memoryview) -> Iterator[memoryview]:
    """Java's clients write a header and blocks with their lengths, and the others one block."""
    if data[: len(_JAVA_SNAPPY)] != _JAVA_SNAPPY:
        yield data
        return
    rest = data[_JAVA_SNAPPY_HEADER_BYTES:]
    while rest:
        end = 4 + int.from_bytes(rest[:4])
        yield rest[4:end]
        rest = rest[end:]


def _within_the_limit(decompress_into: Callable[[Any, Any], int], data: memoryview) -> bytes:
    # Mapped memory costs nothing until it is written.
    with mmap.mmap(-1, MAX_EXPANDED_BATCH_BYTES + 1) as buffer:
        return buffer[: decompress_into(data, buffer)]


_CODECS: dict[int, Callable[[memoryview], bytes]] = {
    1: _gzip,
    2: _snappy,
    3: lambda data: _within_the_limit(cramjam.lz4.decompress_into, data),
    4: lambda data: _within_the_limit(cramjam.zstd.decompress_into, data),
}
