"""The simulated engine's slots, and the clock that they keep."""

import asyncio
from collections import OrderedDict


class Slots:
    """Handed out first come, first served, on an ideal clock.

    A waiter starts when the slot should have come free, not when a busy event loop noticed. So
    lateness never adds up, and a benchmark measures the client and not the simulation.
    """

    def __init__(self, count: int) -> None:
        self.running = 0
        self._count = count
        self._waiters: OrderedDict[asyncio.Future[float], None] = OrderedDict()
        self._sleepers: set[asyncio.Future[None]] = set()

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    async def take(self) -> float:
        """Wait for a slot, and return the time at which its work starts."""
        loop = asyncio.get_running_loop()
        arrived = loop.time()
        if self.running < self._count:
            self.running += 1
            return arrived
        turn: asyncio.Future[float] = loop.create_future()
        self._waiters[turn] = None
        try:
            return max(arrived, await turn)
        except asyncio.CancelledError:
            self._waiters.pop(turn, None)
            if turn.done() and not turn.cancelled():
                self.release(turn.result())
            raise

    def release(self, at: float) -> None:
        while self._waiters:
            turn, _ = self._waiters.popitem(last=False)
            if not turn.done():
                turn.set_result(min(at, turn.get_loop().time()))
                return
        self.running -= 1

    async def sleep_until(self, deadline: float) -> None:
        loop = asyncio.get_running_loop()
        if deadline <= loop.time():
            return
        alarm: asyncio.Future[None] = loop.create_future()
        timer = loop.call_at(deadline, _ring, alarm)
        self._sleepers.add(alarm)
        try:
            await alarm
        finally:
            timer.cancel()
            self._sleepers.discard(alarm)

    def wake_all(self) -> None:
        for alarm in self._sleepers:
            _ring(alarm)


def _ring(alarm: asyncio.Future[None]) -> None:
    if not alarm.done():
        alarm.set_result(None)
