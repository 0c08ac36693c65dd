"""The simulated engine's prefix cache."""

from collections import OrderedDict

from queue_service.engines.simulated.vocabulary import BYTES_PER_TOKEN

BLOCK_TOKENS = 16
_BLOCK = BLOCK_TOKENS * BYTES_PER_TOKEN


class PrefixCache:
    """An LRU cache of full blocks, each keyed by the tenant and all text up to the block's end."""

    def __init__(self, tokens: int) -> None:
        self._capacity = tokens // BLOCK_TOKENS
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def use(self, tenant: str, prompt: str) -> int:
        """Store a prompt, and return how many of its tokens were already cached."""
        if not self._capacity:
            return 0
        key = hash(tenant)
        # The last token is always computed, since the first new one comes from it.
        starts = range(0, len(prompt) - _BLOCK, _BLOCK)
        keys = [key := hash((key, prompt[start : start + _BLOCK])) for start in starts]
        hits = sum(key in self._blocks for key in keys)
        # Backwards, so that a prompt's tail is evicted before the head that it depends on.
        for key in reversed(keys):
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)
        return hits * BLOCK_TOKENS
