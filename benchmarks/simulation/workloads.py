"""The requests of a simulation. A prompt is a list of block ids, and has no text."""

import gzip
import hashlib
import json
import random
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from queue_service.scheduling.prefixes import KEY_BYTES, LENGTHS

BLOCK_TOKENS = 512
_BYTES_PER_TOKEN = 4


@dataclass(eq=False)
class Request:
    arrives_at: float
    input_tokens: int
    output_tokens: int
    blocks: list[int]
    """Equal ids mean an equal prompt up to the end of that block."""

    @cached_property
    def path(self) -> bytes:
        """The path that its text would have."""
        lengths = [n for n in LENGTHS if n <= self.input_tokens * _BYTES_PER_TOKEN]
        ends = ((n, self.blocks[(n - 1) // _BYTES_PER_TOKEN // BLOCK_TOKENS]) for n in lengths)
        return b"".join(hashlib.sha256(repr(end).encode()).digest()[:KEY_BYTES] for end in ends)

    def tokens_in(self, blocks: int) -> int:
        return min(blocks * BLOCK_TOKENS, self.input_tokens)


def read_trace(path: Path, lines: int | None = None) -> list[Request]:
    """Read a trace in Mooncake's format."""
    with gzip.open(path) as file:
        rows = [json.loads(line) for line in file][:lines]
    return [
        Request(r["timestamp"] / 1000, r["input_length"], r["output_length"], r["hash_ids"])
        for r in rows
    ]


def documents_by_questions(documents: int, questions: int, seed: int | None) -> list[Request]:
    """A system prompt, a document of 16 blocks and a short question. With a seed, shuffled."""
    requests = [
        Request(0, 17 * BLOCK_TOKENS + 32, 32, [0, *range(16 * d + 1, 16 * d + 17), -1 - number])
        for d in range(documents)
        for number in range(d * questions, (d + 1) * questions)
    ]
    if seed is not None:
        random.Random(seed).shuffle(requests)
    return requests


def least_tokens(requests: list[Request]) -> int:
    """The prompt tokens to compute if no block is computed twice."""
    sizes = {
        block: request.tokens_in(index + 1) - request.tokens_in(index)
        for request in requests
        for index, block in enumerate(request.blocks)
    }
    return sum(sizes.values())
