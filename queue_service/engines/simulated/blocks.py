"""The KV cache of the simulated engine's batch, which is also its prefix cache, as in vLLM."""

import math
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from queue_service.engines.simulated.cache import BLOCK_TOKENS


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(slots=True)
class BlockTable:
    """The blocks that one sequence holds."""

    size: int = 0
    keys: list[int] = field(default_factory=list)
    """The keys of those that other sequences can find. The rest are private."""


class BlockPool:
    """Running sequences hold and share blocks. Full ones stay cached until the space is needed."""

    def __init__(self, kv_tokens: int | None, cache_tokens: int) -> None:
        self._capacity = blocks_for(kv_tokens) if kv_tokens else math.inf
        self._max_idle = cache_tokens // BLOCK_TOKENS
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._private = 0

    @property
    def free(self) -> float:
        """The number of blocks that no sequence holds, cached or not."""
        return self._capacity - len(self._holders) - self._private

    @property
    def usage(self) -> float | None:
        return None if self._capacity == math.inf else 1 - self.free / self._capacity

    def admit(self, keys: list[int], tokens: int) -> BlockTable | None:
        """Hold the cached start of a sequence, or return None if all its `tokens` would not fit."""
        holders, idle, hits, shared = self._holders, self._idle, 0, 0
        # The last token is always computed, since the next one comes from it.
        for key in keys[: (tokens - 1) // BLOCK_TOKENS]:
            if key in holders:
                shared += 1
            elif key not in idle:
                break
            hits += 1
        if blocks_for(tokens) - shared > self.free:
            return None
        table = BlockTable(hits, keys[:hits])
        for key in table.keys:
            idle.pop(key, None)
            holders[key] = holders.get(key, 0) + 1
        return table

    def grow(self, table: BlockTable, tokens: int) -> bool:
        """Make a table hold `tokens`. Return False if too few blocks are free."""
        if (needed := blocks_for(tokens) - table.size) > self.free:
            return False
        table.size += needed
        self._private += needed
        self._evict()
        return True

    def publish(self, table: BlockTable, keys: Iterable[int]) -> None:
        """Let others find blocks that became full. A copy of a held block stays private."""
        for key in keys:
            if key not in self._holders:
                self._idle.pop(key, None)
                self._holders[key] = 1
                self._private -= 1
                table.keys.append(key)

    def release(self, table: BlockTable) -> None:
        holders = self._holders
        self._private -= table.size - len(table.keys)
        # Backwards, so that a sequence's tail is evicted before the head that it depends on.
        for key in reversed(table.keys):
            if others := holders.pop(key) - 1:
                holders[key] = others
            else:
                self._idle[key] = None
        self._evict()

    def _evict(self) -> None:
        for _ in range(len(self._idle) - int(min(self.free, self._max_idle))):
            self._idle.popitem(last=False)
