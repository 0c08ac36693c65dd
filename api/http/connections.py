"""Handle clients that stop reading or disconnect."""

import asyncio
import socket
import struct
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

T = TypeVar("T")

STALL_SECONDS = 60
"""How long a client may leave pending output unread before its connection is aborted."""
_CHECKS = 4
_NO_LINGER = struct.pack("ii", 1, 0)


class StallTimeoutProtocol(HttpToolsProtocol):
    """Aborts a connection whose client has stopped reading.

    An ASGI application can only close a connection, and a close waits for the client to read.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._unsent = self._idle_checks = 0
        self._next_check = self.loop.call_later(STALL_SECONDS / _CHECKS, self._check_progress)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._unsent = 0
        super().resume_writing()

    def _check_progress(self) -> None:
        before, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        self._idle_checks = self._idle_checks + 1 if 0 < before <= self._unsent else 0
        if self._idle_checks < _CHECKS:
            self._next_check = self.loop.call_later(STALL_SECONDS / _CHECKS, self._check_progress)
            return
        # Without this, the kernel would keep its send buffer and go on retransmitting.
        with suppress(OSError):
            sock = self.transport.get_extra_info("socket")
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
        self.transport.abort()


async def cancel_on_disconnect(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Run `work`. If the client disconnects first, cancel it and raise `ClientDisconnect`."""
    both = working, _ = (
        asyncio.create_task(work),
        asyncio.create_task(_wait_for_disconnect(receive)),
    )
    try:
        await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in both:
            task.cancel()
        await asyncio.wait(both)
    if working.cancelled():
        raise ClientDisconnect
    return working.result()


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
