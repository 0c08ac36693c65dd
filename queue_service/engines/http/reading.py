"""Read a server's reply, whole or as server-sent events, within bounds on size and silence."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from typing import Any

import aiohttp
import orjson

from queue_service.base import strict_json
from queue_service.engines.protocol import PassingError
from queue_service.settings.engines import HttpSettings


def parse(data: bytes) -> dict[str, Any]:
    """A JSON object. What strict JSON can't hold is mended, as `strict_json.dumps` does."""
    return _parse(data, lambda lenient: orjson.loads(strict_json.dumps(lenient)))


def parse_chunk(data: bytes) -> dict[str, Any]:
    """A JSON object, with nothing mended: the other half of a character may be in the next one."""
    return _parse(data, lambda lenient: lenient)


def _parse(data: bytes, mend: Callable[[Any], Any]) -> dict[str, Any]:
    try:
        document = orjson.loads(data)
    except orjson.JSONDecodeError:
        try:
            document = mend(strict_json.loads(data))
        except (ValueError, RecursionError):
            document = None
    if not isinstance(document, dict):
        raise PassingError("The server's reply is not a JSON object.")
    return document


class Reader:
    def __init__(self, response: aiohttp.ClientResponse, bounds: HttpSettings) -> None:
        self._content = response.content
        self._bounds = bounds
        self._size = 0
        self._deadline = self._next_deadline()

    async def whole(self) -> bytes:
        pieces = []
        while piece := await self._read():
            pieces.append(piece)
        return b"".join(pieces)

    async def events(self) -> AsyncGenerator[list[bytes]]:
        """The data of each event, in the groups in which they arrive."""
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
        if self._size > (limit := self._bounds.max_response_bytes):
            raise PassingError(f"The server's reply is larger than max_response_bytes ({limit}).")
        return piece

    def _next_deadline(self) -> float:
        return asyncio.get_running_loop().time() + self._bounds.stall_seconds


def _take_events(lines: list[bytearray], data: list[bytes]) -> list[bytes]:
    """The events that these lines end. `data` keeps the lines of one that is still open."""
    events = []
    for line in lines:
        if line.startswith(b"data:"):
            data.append(bytes(line[5:].strip()))
        elif data and not line.strip():
            events.append(b"\n".join(data))
            data.clear()
    return [event for event in events if event]
