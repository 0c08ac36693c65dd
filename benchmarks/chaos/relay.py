"""A TCP relay on loopback. Usage: relay.py PORT TARGET_PORT

SIGUSR1 resets its connections, and each new one, until SIGUSR2. It is a process of its own, so
that the harness's pauses are not the service's, and so that SIGSTOP makes it swallow all traffic.
"""

import asyncio
import signal
import sys
from contextlib import suppress

import uvloop

HOST = "127.0.0.1"


class Relay:
    def __init__(self, target_port: int) -> None:
        self._target_port = target_port
        self._open: set[asyncio.StreamWriter] = set()
        self._is_cut = False

    def cut(self) -> None:
        self._is_cut = True
        for end in self._open:
            end.transport.abort()

    def restore(self) -> None:
        self._is_cut = False

    async def serve(self, from_near: asyncio.StreamReader, near: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            if not self._is_cut:
                from_far, far = await asyncio.open_connection(HOST, self._target_port)
                await asyncio.gather(self._pump(from_near, far), self._pump(from_far, near))
        near.close()

    async def _pump(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        self._open.add(sink)
        with suppress(OSError):
            while (data := await source.read(1 << 18)) and not sink.is_closing():
                sink.write(data)
                await sink.drain()
        self._open.discard(sink)
        sink.close()


async def main(port: int, target_port: int) -> None:
    relay, loop = Relay(target_port), asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGUSR1, relay.cut)
    loop.add_signal_handler(signal.SIGUSR2, relay.restore)
    server = await asyncio.start_server(relay.serve, HOST, port, backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main(*map(int, sys.argv[1:])))
