"""The keys of cached blocks, and the prefix cache of the simulated engine's independent slots."""

from collections import OrderedDict

from queue_service.engines.simulated.vocabulary import BYTES_PER_TOKEN, count_tokens

BLOCK_TOKENS = 16
_BLOCK = BLOCK_TOKENS * BYTES_PER_TOKEN


def block_keys(scope: str, prompt: str, tokens: int) -> list[int]:
    """Return a key for each full block in the first `tokens` of a prompt and its answer."""
    data, key = prompt.encode(), hash(scope)
    ends = range(_BLOCK, min(len(data), tokens * BYTES_PER_TOKEN) + 1, _BLOCK)
    keys = [key := hash((key, data[end - _BLOCK : end])) for end in ends]
    # The answer is a function of the prompt, so a position identifies each of its blocks.
    rest = data[len(keys) * _BLOCK :]
    return keys + [hash((key, rest, at)) for at in range(len(keys), tokens // BLOCK_TOKENS)]


class PrefixCache:
    """An LRU cache of full blocks, each keyed by a scope and all text up to the block's end."""

    def __init__(self, tokens: int) -> None:
        self._capacity = tokens // BLOCK_TOKENS
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def use(self, scope: str, prompt: str) -> int:
        """Store a prompt, and return how many of its tokens were already cached."""
        if not self._capacity:
            return 0
        # The last token is always computed, since the first new one comes from it.
        keys = block_keys(scope, prompt, count_tokens(prompt) - 1)
        hits = sum(key in self._blocks for key in keys)
        # Backwards, so that a prompt's tail is evicted before the head that it depends on.
        for key in reversed(keys):
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)
        return hits * BLOCK_TOKENS
