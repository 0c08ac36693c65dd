"""Server-sent events: encoding frames, and a streaming response that stops on a disconnect."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

import orjson
from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from queue_service.api.http.connections import cancel_on_disconnect
from queue_service.protocol.json_lines import as_line

KEEP_ALIVE = b": keep-alive\n\n"
RETRY = b"retry: 1000\n"
"""A field that any frame may carry: the milliseconds that a browser waits to reconnect."""

_SLICE_BYTES = 64 << 10
_HEADERS = {"Cache-Control": "no-store, no-transform", "X-Accel-Buffering": "no"}


def frame(event: str, data: Any, event_id: object = None) -> bytes:
    head = f"event: {event}\n" if event_id is None else f"id: {event_id}\nevent: {event}\n"
    return _frame(head.encode(), data)


def unnamed_frame(data: Any) -> bytes:
    return _frame(b"", data)


def _frame(head: bytes, data: Any) -> bytes:
    return b"%bdata: %b\n" % (head, as_line(orjson.dumps(data)))


class EventStream(Response):
    """Streams frames to the client.

    An error before the first frame becomes a normal error reply.
    """

    media_type = "text/event-stream"

    def __init__(self, frames: AsyncGenerator[bytes], status_code: int = 200) -> None:
        self._frames = frames
        self.status_code = status_code
        self.background = None
        self.init_headers(_HEADERS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._frames):
            first = await anext(self._frames)
            start = {"status": self.status_code, "headers": self.raw_headers}
            await send({"type": "http.response.start", **start})
            with suppress(ClientDisconnect):
                await cancel_on_disconnect(receive, self._send(first, send))

    async def _send(self, body: bytes, send: Send) -> None:
        """`send` blocks while the buffer is full. `StallTimeoutProtocol` limits how long."""
        with suppress(OSError):
            while body:
                for start in range(0, len(body), _SLICE_BYTES):
                    piece = body[start : start + _SLICE_BYTES]
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
                body = await anext(self._frames, b"")
            await send({"type": "http.response.body", "body": b"", "more_body": False})


class JsonLines(EventStream):
    """Streams JSON Lines in the way that `EventStream` streams frames."""

    media_type = "application/jsonl"


async def with_keep_alive(frames: AsyncGenerator[bytes], seconds: float) -> AsyncGenerator[bytes]:
    """Yield the frames, and a keep-alive comment whenever `seconds` pass without one."""
    async with aclosing(frames):
        while True:
            coming = asyncio.ensure_future(anext(frames, b""))
            try:
                while not (await asyncio.wait([coming], timeout=seconds))[0]:
                    yield KEEP_ALIVE
            finally:
                if coming.cancel():
                    await asyncio.wait([coming])
            if not (next_frame := coming.result()):
                return
            yield next_frame
