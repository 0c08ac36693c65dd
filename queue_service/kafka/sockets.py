"""Cut an aiokafka client off from its brokers.

Its own ways to stop all wait for a broker: they flush, redial, and close a socket only once that
has sent what it holds. With a broker that is frozen, tasks, sockets and buffers would stay behind.
Once it is cut off, every call of the client fails at once, and so it stops at once.
"""

import asyncio
from contextlib import suppress
from typing import Any

from aiokafka.client import AIOKafkaClient

from queue_service.kafka.dials import Dials


class Sockets:
    def __init__(self, client: AIOKafkaClient) -> None:
        # Every call of a client gets its connection here. aiokafka has no hook for it.
        self._dial, client._get_conn = client._get_conn, self._connection
        self.outcomes = Dials()
        self._dials: set[asyncio.Timeout] = set()
        self._transports: set[asyncio.WriteTransport] = set()
        self._is_cut = False

    def cut(self) -> None:
        self._is_cut = True
        for dial in self._dials:
            if not dial.expired():
                dial.reschedule(0)
        while self._transports:
            _abort(self._transports.pop())

    async def _connection(self, node: Any, **options: Any) -> Any:
        if self._is_cut:
            return None
        connection = None
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as dial:
                self._dials.add(dial)
                try:
                    with self.outcomes.watched():
                        connection = await self._dial(node, **options)
                finally:
                    self._dials.discard(dial)
        if connection is not None and connection.connected():
            self._keep(connection._writer.transport)
        return connection

    def _keep(self, transport: asyncio.WriteTransport) -> None:
        if transport not in self._transports:
            self._transports.add(transport)
            for ended in [t for t in self._transports if self._is_cut or t.is_closing()]:
                self._transports.remove(ended)
                _abort(ended)


def _abort(transport: asyncio.WriteTransport) -> None:
    # One that is closing with nothing left to send ends by itself, and may have already.
    if not transport.is_closing() or transport.get_write_buffer_size():
        transport.abort()
