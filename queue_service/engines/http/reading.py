"""Read a server's reply, either complete or as server-sent events."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from typing import Any

import aiohttp
import orjson

from queue_service.base import strict_json
from queue_service.engines.protocol import TransientError
from queue_service.settings.engines import HttpSettings


def parse(data: bytes) -> dict[str, Any]:
    """Parse a JSON object. Values that strict JSON forbids are replaced as in `strict_json`."""
    return _parse(data, lambda lenient: orjson.loads(strict_json.dumps(lenient)))


def parse_chunk(data: bytes) -> dict[str, Any]:
    """Parse a JSON object as it is, because a surrogate pair may continue in the next chunk."""
    return _parse(data, lambda lenient: lenient)


def _parse(data: bytes, repair: Callable[[Any], Any]) -> dict[str, Any]:
    try:
        document = orjson.loads(data)
    except orjson.JSONDecodeError:
        try:
            document = repair(strict_json.loads(data))
        except (ValueError, RecursionError):
            document = None
    if not isinstance(document, dict):
        raise TransientError("The server's reply is not a JSON object.")
    return document


class ResponseReader:
    """Reads one response's body, and enforces `max_response_bytes` and `stall_seconds`."""

    def __init__(self, response: aiohttp.ClientResponse, settings: HttpSettings) -> None:
        self._content = response.content
        self._settings = settings
        self._size = 0
        self._deadline = self._next_deadline()

    async def read_all(self) -> bytes:
        pieces = []
        while piece := await self._read():
            pieces.append(piece)
        return b"".join(pieces)

    async def events(self) -> AsyncGenerator[list[bytes]]:
        """Yield the events' data, grouped by the read in which they arrived."""
        rest = bytearray()
        data: list[bytes] = []
        while piece := await self._read():
            rest += piece
            if b"\n" not in piece:
                continue
            *lines, rest = rest.split(b"\n")
            # Only an event counts as progress: a stuck server may still send keep-alive comments.
            if events := _take_events(lines, data):
                yield events
                self._deadline = self._next_deadline()
        if events := _take_events([rest, bytearray()], data):
            yield events

    async def _read(self) -> bytes:
        async with asyncio.timeout_at(self._deadline):
            piece = await self._content.readany()
        self._size += len(piece)
        if self._size > (limit := self._settings.max_response_bytes):
            raise TransientError(f"The server's reply is larger than max_response_bytes ({limit}).")
        return piece

    def _next_deadline(self) -> float:
        return asyncio.get_running_loop().time() + self._settings.stall_seconds


def _take_events(lines: list[bytearray], data: list[bytes]) -> list[bytes]:
    """Return the events that these lines complete. `data` keeps an unfinished event's lines."""
    events = []
    for line in lines:
        if line.startswith(b"data:"):
            data.append(bytes(line[5:].strip()))
        elif data and not line.strip():
            events.append(b"\n".join(data))
            data.clear()
    return [event for event in events if event]
