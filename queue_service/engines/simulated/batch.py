"""The simulated engine's scheduler, where requests hinder each other as they do in vLLM."""

import asyncio
import math
from collections import OrderedDict
from dataclasses import dataclass, field

from queue_service.settings.engines import SimulatedArgs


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
