"""Order lines so that those with a shared prefix run together, and the rest keep their order.

A prompt's *path* has a checksum for each of a fixed series of prefix lengths, so two paths agree as
far as their prompts do. Sorted by path, lines with a common prefix are neighbours. Each path is
then cut to the most that it shares with a neighbour, and the lines are sorted by that and by line
number. Text that no other line shares thus doesn't affect a line's position.
"""

import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, takewhile
from typing import Any

import orjson

from queue_service.protocol.limits import MAX_REQUEST_BYTES

_SHORTEST = 256
"""In bytes. A shorter shared prefix is not worth reordering for."""
_STEP = 4
_IN_PROMPT_ORDER = ("model", "tools", "instructions", "messages", "prompt", "input")


def _lengths() -> Iterator[int]:
    """Yield lengths that grow by a quarter, so at most a fifth of a shared prefix is missed."""
    length = _SHORTEST
    while length < MAX_REQUEST_BYTES:
        yield length
        length += max(length // 4, _SHORTEST // 4)


_LENGTHS = list(_lengths())


def path_of(body: dict[str, Any]) -> bytes:
    try:
        prompt = orjson.dumps([body[name] for name in _IN_PROMPT_ORDER if name in body])
    except orjson.JSONEncodeError:
        return b""  # It will fail on arrival.
    if len(prompt) < _SHORTEST:
        return b""
    path, checksum, start = bytearray(), 0, 0
    for length in takewhile(len(prompt).__ge__, _LENGTHS):
        checksum, start = zlib.crc32(prompt[start:length], checksum), length
        path += checksum.to_bytes(_STEP)
    return bytes(path)


def cut_to_shared(by_path: Iterable[tuple[bytes, int]]) -> Iterator[tuple[bytes, int]]:
    """Yield each path and line, with the path cut to what it shares with a neighbour."""
    path, line, with_earlier = b"", 0, 0
    for next_path, next_line in chain(by_path, [(b"", 0)]):
        with_next = _shared(path, next_path)
        if line:
            yield path[: max(with_earlier, with_next)], line
        path, line, with_earlier = next_path, next_line, with_next


def _shared(one: bytes, other: bytes) -> int:
    length = min(len(one), len(other))
    while one[:length] != other[:length]:
        length -= _STEP
    return length
