"""The simulated engine's independent slots.

They use an ideal clock: work starts when it was due, not when a busy event loop got to it. So
delays never accumulate, and a benchmark measures the client, not the simulation.
"""

import asyncio
from collections import OrderedDict


class SlotScheduler:
    """A fixed number of slots, assigned in order of arrival. Attempts don't slow each other."""

    def __init__(self, count: int) -> None:
        self.running = 0
        self._count = count
        self._waiters: OrderedDict[asyncio.Future[float], None] = OrderedDict()
        self._sleepers: set[asyncio.Future[None]] = set()

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    async def acquire(self) -> float:
        """Wait for a slot, and return the time at which its work starts."""
        loop = asyncio.get_running_loop()
        arrived = loop.time()
        if self.running < self._count:
            self.running += 1
            return arrived
        waiter: asyncio.Future[float] = loop.create_future()
        self._waiters[waiter] = None
        try:
            return max(arrived, await waiter)
        except asyncio.CancelledError:
            self._waiters.pop(waiter, None)
            if waiter.done() and not waiter.cancelled():
                self.release(waiter.result())
            raise

    def release(self, at: float) -> None:
        while self._waiters:
            waiter, _ = self._waiters.popitem(last=False)
            if not waiter.done():
                waiter.set_result(min(at, waiter.get_loop().time()))
                return
        self.running -= 1

    async def sleep_until(self, deadline: float) -> None:
        loop = asyncio.get_running_loop()
        if deadline <= loop.time():
            return
        wakeup: asyncio.Future[None] = loop.create_future()
        timer = loop.call_at(deadline, _wake, wakeup)
        self._sleepers.add(wakeup)
        try:
            await wakeup
        finally:
            timer.cancel()
            self._sleepers.discard(wakeup)

    def wake_all(self) -> None:
        for wakeup in self._sleepers:
            _wake(wakeup)


def _wake(wakeup: asyncio.Future[None]) -> None:
    if not wakeup.done():
        wakeup.set_result(None)
