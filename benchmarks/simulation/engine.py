"""An engine with continuous batching, chunked prefill and one pool of blocks, as vLLM has."""

from collections import Counter, OrderedDict, deque
from dataclasses import dataclass
from itertools import takewhile

from benchmarks.simulation.workloads import BLOCK_TOKENS, Request

SLOTS = 256
_STEP_TOKENS = 8192
_STEP_SECONDS, _SEQUENCE_SECONDS, _PREFILL_SECONDS = 0.01, 0.00005, 0.00002


@dataclass(eq=False)
class Sequence:
    token: int
    request: Request
    unread: int = 0
    generated: int = 0


class Engine:
    def __init__(self, cache_tokens: int) -> None:
        self.computed = 0
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._size = cache_tokens // BLOCK_TOKENS
        self._pinned = Counter[int]()
        self._free: OrderedDict[int, None] = OrderedDict()
        self._for_output = 0

    def step(self) -> tuple[float, list[Sequence], list[Sequence]]:
        """Run one step. Return its seconds, and the sequences that start and end with it."""
        budget, started, index = _STEP_TOKENS, [], 0
        while index < len(self.running) or (budget and self._admit()):
            sequence, index = self.running[index], index + 1
            if sequence.unread:
                read = min(sequence.unread, budget)
                sequence.unread, budget = sequence.unread - read, budget - read
                if sequence.unread:
                    continue
                started.append(sequence)
            sequence.generated += 1
        self.computed += _STEP_TOKENS - budget
        seconds = _STEP_SECONDS + len(self.running) * _SEQUENCE_SECONDS
        ended = [s for s in self.running if s.generated >= max(s.request.output_tokens, 1)]
        for sequence in ended:
            self._release(sequence)
        return seconds + (_STEP_TOKENS - budget) * _PREFILL_SECONDS, started, ended

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) == SLOTS:
            return False
        request = self.waiting[0].request
        needed = sum(block not in self._pinned for block in request.blocks) + _output(request)
        if self.running and len(self._pinned) + self._for_output + needed > self._size:
            return False
        hits = takewhile(lambda b: b in self._pinned or b in self._free, request.blocks)
        self.running.append(sequence := self.waiting.popleft())
        sequence.unread = max(request.input_tokens - request.tokens_in(len(list(hits))), 1)
        self._pinned.update(request.blocks)
        self._for_output += _output(request)
        for block in request.blocks:
            self._free.pop(block, None)
        while self._free and len(self._pinned) + self._for_output + len(self._free) > self._size:
            self._free.popitem(last=False)
        return True

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._for_output -= _output(sequence.request)
        for block in reversed(sequence.request.blocks):
            self._pinned[block] -= 1
            if not self._pinned[block]:
                del self._pinned[block]
                self._free[block] = None


def _output(request: Request) -> int:
    return round(request.output_tokens / BLOCK_TOKENS)
