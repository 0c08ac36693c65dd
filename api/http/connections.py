"""Handle clients that stop reading or disconnect."""

import asyncio
import socket
import struct
from contextlib import suppress

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

STALL_SECONDS = 60
"""How long a client may leave pending output unread before its connection is aborted."""
_LOOKS = 4
_NO_LINGER = struct.pack("ii", 1, 0)


class Connection(HttpToolsProtocol):
    """Aborts a connection whose client has stopped reading.

    An ASGI application can only close a connection, and a close waits for the client to read.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._unsent = self._idle_looks = 0
        self._next_look = self.loop.call_later(STALL_SECONDS / _LOOKS, self._look)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._unsent = 0
        super().resume_writing()

    def _look(self) -> None:
        before, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        self._idle_looks = self._idle_looks + 1 if 0 < before <= self._unsent else 0
        if self._idle_looks < _LOOKS:
            self._next_look = self.loop.call_later(STALL_SECONDS / _LOOKS, self._look)
            return
        # Without this, the kernel would keep its send buffer and go on retransmitting.
        with suppress(OSError):
            own = self.transport.get_extra_info("socket")
            own.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
        self.transport.abort()
