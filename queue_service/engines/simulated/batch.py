"""Continuous batching, by the rules of vLLM's V1 scheduler with its default settings.

It uses an ideal clock, as the slot scheduler does.
"""

import asyncio
import math
from collections import OrderedDict
from dataclasses import dataclass, field

from queue_service.engines.simulated.blocks import BlockPool, BlockTable
from queue_service.engines.simulated.cache import BLOCK_TOKENS
from queue_service.settings.engines import SimulatedArgs


@dataclass(slots=True)
class Totals:
    """The work that a batch has done, including work that it repeated or that was cancelled."""

    prompt_tokens_computed: int = 0
    output_tokens: int = 0
    steps: int = 0


@dataclass(slots=True, eq=False)
class ScheduledSequence:
    """One prompt's state in the `BatchScheduler`."""

    context: int
    """The number of tokens in its prompt and checkpoint."""
    length: int
    """The number of tokens to generate. With 0, it ends once its prompt is read."""
    keys: list[int]
    """The keys of its full blocks, output included. Empty if it bypasses the prefix cache."""
    cached: int | None = None
    """The number of tokens that were cached when it was first scheduled."""
    computed: int = 0
    generated: int = 0
    table: BlockTable = field(default_factory=BlockTable)
    is_decoding: bool = False
    awaited: float = math.inf
    reached: asyncio.Event = field(default_factory=asyncio.Event)


class BatchScheduler:
    """Each step spends a budget of tokens, on running sequences first and then on waiting ones.

    A prompt that exceeds the budget is read over several steps. A sequence looks up the prefix
    cache when it is admitted, and its own blocks can be found from the step that computes them.
    When the KV cache is full, the newest sequence is preempted. It returns to the front of the
    queue, and later computes again whatever has been evicted.
    """

    def __init__(self, args: SimulatedArgs, prefill_token_seconds: float) -> None:
        self.preemptions = 0
        self.totals = Totals()
        self._args = args
        self._prefill = prefill_token_seconds
        self._pool = BlockPool(args.kv_tokens, args.cache_tokens)
        self._running: dict[ScheduledSequence, None] = {}
        self._waiting: OrderedDict[ScheduledSequence, None] = OrderedDict()
        self._step: list[ScheduledSequence] = []
        self._budget = 0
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
        return self._pool.usage

    def add(self, sequences: list[ScheduledSequence]) -> None:
        self._waiting.update(dict.fromkeys(sequences))
        if self._timer is None:
            self._begin_step(asyncio.get_running_loop().time())

    def remove(self, sequence: ScheduledSequence) -> None:
        self._waiting.pop(sequence, None)
        if sequence in self._running:
            del self._running[sequence]
            self._pool.release(sequence.table)

    async def wait_for_tokens(self, sequence: ScheduledSequence, tokens: int) -> None:
        """Wait until the prompt is read, and the sequence has that many tokens or has ended."""
        tokens = max(1, min(tokens, sequence.length))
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
        preemptions, computed = self.preemptions, self.totals.prompt_tokens_computed
        self._step, self._budget = [], self._args.step_tokens
        for sequence in list(self._running):
            while self._budget and sequence in self._running and not self._schedule(sequence):
                self._preempt_newest()
        if preemptions == self.preemptions:
            self._admit()
        seconds = self._args.token_seconds + len(self._step) * self._args.batch_token_seconds
        seconds += (self.totals.prompt_tokens_computed - computed) * self._prefill
        loop, due = asyncio.get_running_loop(), at + seconds
        has_work = self._running or self._waiting
        self._timer = loop.call_at(due, self._end_step, due) if has_work else None

    def _end_step(self, at: float) -> None:
        self.totals.steps += 1
        for sequence in self._step:
            is_read = sequence.computed == sequence.context + sequence.generated
            if not is_read or sequence not in self._running:
                continue
            sequence.is_decoding = True
            sequence.generated += 1
            self.totals.output_tokens += sequence.length > 0
            if sequence.generated >= sequence.awaited:
                sequence.reached.set()
            if sequence.generated >= sequence.length:
                self.remove(sequence)
        self._begin_step(at)

    def _schedule(self, sequence: ScheduledSequence) -> bool:
        """Add a sequence's next tokens to the step. Return False if the cache has no room."""
        start, table = sequence.computed, sequence.table
        end = min(sequence.context + sequence.generated, start + self._budget)
        if end > table.size * BLOCK_TOKENS and not self._pool.grow(table, end):
            return False
        if (first := start // BLOCK_TOKENS) < (last := end // BLOCK_TOKENS):
            self._pool.publish(table, sequence.keys[first:last])
        if not sequence.is_decoding:
            self.totals.prompt_tokens_computed += end - start
        sequence.computed = end
        self._budget -= end - start
        self._step.append(sequence)
        return True

    def _admit(self) -> None:
        while self._waiting and self._budget and self.running < self._args.slots:
            sequence = next(iter(self._waiting))
            table = self._pool.admit(sequence.keys, sequence.context + sequence.generated)
            if table is None:
                return
            del self._waiting[sequence]
            self._running[sequence] = None
            sequence.table, sequence.computed = table, table.size * BLOCK_TOKENS
            if sequence.cached is None:
                sequence.cached = sequence.computed
            self._schedule(sequence)

    def _preempt_newest(self) -> None:
        sequence = next(reversed(self._running))
        self.remove(sequence)
        sequence.is_decoding = False
        self._waiting[sequence] = None
        self._waiting.move_to_end(sequence, last=False)
        self.preemptions += 1
