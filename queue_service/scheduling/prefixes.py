"""Describe a prompt by its prefixes, without a tokenizer.

A prompt's *path* has a *key*, which is a hash, for each of a fixed series of prefix lengths. Two
paths agree as far as their prompts do, so prompts with a common prefix are neighbours when they are
sorted by path. The lengths grow by a quarter, so at most a fifth of a shared prefix is missed.
"""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import orjson

KEY_BYTES = 8
_LONGEST = 1 << 20
_IN_PROMPT_ORDER = ("tools", "instructions", "messages", "prompt", "input")


def lengths_from(shortest: int) -> list[int]:
    lengths = [shortest]
    while lengths[-1] < _LONGEST:
        lengths.append(lengths[-1] + lengths[-1] // 4)
    return lengths


LENGTHS = lengths_from(1200)
"""In bytes. A shorter prefix takes a GPU less time to compute than it takes us to schedule."""


def path_of(body: Mapping[str, Any], scope: str, lengths: Sequence[int] = LENGTHS) -> bytes:
    """Return the path of a body's prompt. Paths of different scopes never agree."""
    try:
        prompt = memoryview(orjson.dumps([body[name] for name in _IN_PROMPT_ORDER if name in body]))
    except orjson.JSONEncodeError:
        return b""  # No engine will run it.
    if len(prompt) < lengths[0]:
        return b""
    keys, digest, start = [], hashlib.sha256(orjson.dumps(scope)), 0
    for length in takewhile(len(prompt).__ge__, lengths):
        digest.update(prompt[start:length])
        keys.append(digest.digest()[:KEY_BYTES])
        start = length
    return b"".join(keys)


def keys_of(path: bytes) -> list[bytes]:
    return [path[start : start + KEY_BYTES] for start in range(0, len(path), KEY_BYTES)]


def size_of(path: bytes) -> int:
    """Return the bytes of the prompt that the path covers."""
    return LENGTHS[len(path) // KEY_BYTES - 1] if path else 0
