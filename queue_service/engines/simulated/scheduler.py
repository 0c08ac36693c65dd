"""The simulated engine's two schedulers: independent slots, and a shared batch like vLLM's.

Both use an ideal clock: work starts when it was due, not when a busy event loop got to it. So
delays never accumulate, and a benchmark measures the client, not the simulation.
"""

import asyncio
import math
from collections import OrderedDict
from dataclasses import dataclass, field

from queue_service.settings.engines import SimulatedArgs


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


@dataclass(slots=True, eq=False)
class ScheduledSequence:
    """One attempt's state in the `BatchScheduler`."""

    context: int
    """The number of tokens in its prompt and checkpoint."""
    length: int
    """The number of tokens to generate."""
    prefill_seconds: float
    generated: int = 0
    awaited: float = math.inf
    reached: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def cache_tokens(self) -> int:
        """The KV cache space that it needs for the next step."""
        return self.context + self.generated + 1


class BatchScheduler:
    """Continuous batching: each step prefills new sequences and generates a token for all.

    When the KV cache is full, the newest sequence is preempted. It returns to the front of the
    queue, and all its tokens are prefilled again.
    """

    def __init__(self, args: SimulatedArgs, prefill_token_seconds: float) -> None:
        self.preemptions = 0
        self._args = args
        self._prefill = prefill_token_seconds
        self._capacity = args.kv_tokens or math.inf
        self._running: dict[ScheduledSequence, None] = {}
        self._waiting: OrderedDict[ScheduledSequence, None] = OrderedDict()
        self._timer: asyncio.TimerHandle | None = None
        self._is_stopped = False

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def cache_usage(self) -> float | None:
        return self._cache_used() / self._capacity if self._args.kv_tokens else None

    def add(self, sequence: ScheduledSequence) -> None:
        self._waiting[sequence] = None
        if self._timer is None:
            self._begin_step(asyncio.get_running_loop().time())

    def remove(self, sequence: ScheduledSequence) -> None:
        self._running.pop(sequence, None)
        self._waiting.pop(sequence, None)

    async def wait_for_tokens(self, sequence: ScheduledSequence, tokens: int) -> None:
        if sequence.generated < tokens and not self._is_stopped:
            sequence.awaited = tokens
            sequence.reached.clear()
            await sequence.reached.wait()

    def stop(self) -> None:
        self._is_stopped = True
        if self._timer:
            self._timer.cancel()
        for sequence in (*self._running, *self._waiting):
            sequence.reached.set()

    def _begin_step(self, at: float) -> None:
        free = self._capacity - self._cache_used()
        self._preempt(-free)
        seconds = self._admit(free)
        seconds += self._args.token_seconds + self.running * self._args.batch_token_seconds
        loop, due = asyncio.get_running_loop(), at + seconds
        self._timer = loop.call_at(due, self._end_step, due) if self._running else None

    def _end_step(self, at: float) -> None:
        for sequence in list(self._running):
            sequence.generated += 1
            if sequence.generated >= sequence.awaited:
                sequence.reached.set()
            if sequence.generated >= sequence.length:
                del self._running[sequence]
        self._begin_step(at)

    def _admit(self, free: float) -> float:
        seconds = 0.0
        while self._waiting and self.running < self._args.slots:
            if (free := free - next(iter(self._waiting)).cache_tokens) < 0:
                break
            sequence, _ = self._waiting.popitem(last=False)
            self._running[sequence] = None
            seconds += sequence.prefill_seconds
        return seconds

    def _preempt(self, shortfall: float) -> None:
        while shortfall > 0:
            sequence, _ = self._running.popitem()
            sequence.prefill_seconds = (sequence.context + sequence.generated) * self._prefill
            self._waiting[sequence] = None
            self._waiting.move_to_end(sequence, last=False)
            self.preemptions += 1
            shortfall -= sequence.cache_tokens

    def _cache_used(self) -> int:
        return sum(sequence.cache_tokens for sequence in self._running)


def _wake(wakeup: asyncio.Future[None]) -> None:
    if not wakeup.done():
        wakeup.set_result(None)
