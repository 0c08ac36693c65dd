"""Server-sent events: encoding frames, and a streaming response that stops on a disconnect."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing, suppress
from typing import Any, TypeVar

import orjson
from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from queue_service.protocol.json_lines import as_line

T = TypeVar("T")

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
            async with asyncio.TaskGroup() as tasks:
                both = tasks.create_task(self._send(first, send)), tasks.create_task(_left(receive))
                await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
                for task in both:
                    task.cancel()

    async def _send(self, body: bytes, send: Send) -> None:
        """`send` blocks while the buffer is full. `StallTimeoutProtocol` limits how long."""
        with suppress(OSError):
            while body:
                for start in range(0, len(body), _SLICE_BYTES):
                    piece = body[start : start + _SLICE_BYTES]
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
                body = await anext(self._frames, b"")
            await send({"type": "http.response.body", "body": b"", "more_body": False})


async def kept_alive(frames: AsyncGenerator[bytes], seconds: float) -> AsyncGenerator[bytes]:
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


async def unless_left(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Run `work`. If the client disconnects first, cancel it and raise `ClientDisconnect`."""
    both = working, _ = asyncio.create_task(work), asyncio.create_task(_left(receive))
    try:
        await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in both:
            task.cancel()
        await asyncio.wait(both)
    if working.cancelled():
        raise ClientDisconnect
    return working.result()


async def _left(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
