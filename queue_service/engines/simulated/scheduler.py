"""The simulated engine's slots, and the clock that they keep."""

import asyncio
import math
from collections import OrderedDict
from dataclasses import dataclass, field

from queue_service.settings.engines import SimulatedArgs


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


@dataclass(slots=True, eq=False)
class Sequence:
    context: int
    """The tokens that it comes with."""
    length: int
    """The tokens to make."""
    prefill_seconds: float
    made: int = 0
    awaited: float = math.inf
    reached: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def need(self) -> int:
        """Its part of the KV cache in the next step."""
        return self.context + self.made + 1


class Batch:
    """Each step gives one token to all that run, and reads the prompts of those that it lets in.

    When they outgrow the cache, the newest goes back to the head of the line, and all its tokens
    are read again on its return. Steps keep an ideal clock, as `Slots` does.
    """

    def __init__(self, args: SimulatedArgs, prefill_token_seconds: float) -> None:
        self.preemptions = 0
        self._args = args
        self._prefill = prefill_token_seconds
        self._capacity = args.kv_tokens or math.inf
        self._running: dict[Sequence, None] = {}
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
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
        return self._needed() / self._capacity if self._args.kv_tokens else None

    def add(self, sequence: Sequence) -> None:
        self._waiting[sequence] = None
        if self._timer is None:
            self._begin_step(asyncio.get_running_loop().time())

    def remove(self, sequence: Sequence) -> None:
        self._running.pop(sequence, None)
        self._waiting.pop(sequence, None)

    async def reach(self, sequence: Sequence, tokens: int) -> None:
        if sequence.made < tokens and not self._is_stopped:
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
        free = self._capacity - self._needed()
        self._preempt(-free)
        seconds = self._let_in(free)
        seconds += self._args.token_seconds + self.running * self._args.batch_token_seconds
        loop, due = asyncio.get_running_loop(), at + seconds
        self._timer = loop.call_at(due, self._end_step, due) if self._running else None

    def _end_step(self, at: float) -> None:
        for sequence in list(self._running):
            sequence.made += 1
            if sequence.made >= sequence.awaited:
                sequence.reached.set()
            if sequence.made >= sequence.length:
                del self._running[sequence]
        self._begin_step(at)

    def _let_in(self, free: float) -> float:
        seconds = 0.0
        while self._waiting and self.running < self._args.slots:
            if (free := free - next(iter(self._waiting)).need) < 0:
                break
            sequence, _ = self._waiting.popitem(last=False)
            self._running[sequence] = None
            seconds += sequence.prefill_seconds
        return seconds

    def _preempt(self, lacking: float) -> None:
        while lacking > 0:
            sequence, _ = self._running.popitem()
            sequence.prefill_seconds = (sequence.context + sequence.made) * self._prefill
            self._waiting[sequence] = None
            self._waiting.move_to_end(sequence, last=False)
            self.preemptions += 1
            lacking -= sequence.need

    def _needed(self) -> int:
        return sum(sequence.need for sequence in self._running)


def _ring(alarm: asyncio.Future[None]) -> None:
    if not alarm.done():
        alarm.set_result(None)
