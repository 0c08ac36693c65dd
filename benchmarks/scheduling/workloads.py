"""The requests that the sides are given."""

import gzip
import itertools
import json
import random
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from queue_service.engines.simulated.vocabulary import BYTES_PER_TOKEN

MODEL = "simulated"
SHORT_TOKENS, LONG_TOKENS = 256, 12_000
_HASHED_TOKENS = 512
_ENDING_TOKENS = 4


class Item(NamedTuple):
    """One request. No two have the same prompt."""

    prompt: str
    max_tokens: int | None = None
    """The answer's exact length. If None, the model chooses one that no side can foresee."""
    at: float = 0
    """When it arrives, in seconds from the start."""

    @property
    def body(self) -> dict[str, Any]:
        limits = {"max_tokens": self.max_tokens or 4096, "ignore_eos": bool(self.max_tokens)}
        return {"model": MODEL, "prompt": self.prompt} | limits


class Workload(NamedTuple):
    items: list[Item]
    least: int
    """The prompt tokens that one engine with an unlimited cache would compute."""

    def queued(self) -> "Workload":
        return self._replace(items=[item._replace(at=0) for item in self.items])


def text(name: object, tokens: int) -> str:
    return random.Random(str(name)).randbytes(tokens * BYTES_PER_TOKEN // 2).hex()


def count_tokens(items: Iterable[Item]) -> int:
    return sum(len(item.prompt) for item in items) // BYTES_PER_TOKEN


def trace(path: Path, lines: int) -> Workload:
    """The first lines of a Mooncake trace. Equal hash ids give equal text."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        rows = [json.loads(line) for line in itertools.islice(file, lines)]
    block = cache(lambda name: text(name, _HASHED_TOKENS))
    items, lengths = [], dict[int, int]()
    for number, row in enumerate(rows):
        for place, name in enumerate(row["hash_ids"]):
            length = min(_HASHED_TOKENS, row["input_length"] - place * _HASHED_TOKENS)
            lengths[name] = max(length, lengths.get(name, 0))
        prompt = "".join(map(block, row["hash_ids"]))[: row["input_length"] * BYTES_PER_TOKEN]
        ending = text(("line", number), _ENDING_TOKENS)
        at = (row["timestamp"] - rows[0]["timestamp"]) / 1000
        items.append(Item(prompt + ending, max(row["output_length"], 1), at))
    return Workload(items, sum(lengths.values()) + len(rows) * _ENDING_TOKENS)


def documents(name: str, count: int, questions: int) -> Workload:
    """Every question about every document, shuffled."""
    question_tokens, answer_tokens = 32, 64
    asked = [text(("question", number), question_tokens) for number in range(questions)]
    texts = [text((name, number), LONG_TOKENS) for number in range(count)]
    items = [Item(document + question, answer_tokens) for document in texts for question in asked]
    random.Random(0).shuffle(items)
    return Workload(items, count * LONG_TOKENS + len(items) * question_tokens)


def unshared(name: str, count: int, tokens: int, max_tokens: int | None = None) -> Workload:
    items = [Item(text((name, number), tokens), max_tokens) for number in range(count)]
    return Workload(items, count * tokens)
