"""The simulated model's tokens: four bytes of a prompt, or one word of an answer."""

import itertools
import math
import struct
from collections.abc import Sequence

BYTES_PER_TOKEN = 4

_SYLLABLES = [a + b for a in "bdfgklmnprstv" for b in "aeiou"]
# The count is prime, so any stride visits every word, and a gap or a repeat shows in the text.
WORDS = [f" {a}{b}" for a, b in itertools.product(_SYLLABLES, repeat=2)][:4093]
WORD_LENGTH = len(WORDS[0])
# Above any real vocabulary, so that prompt tokens can be told from answer tokens.
FIRST_WORD = 1 << 24
_FIRST_PIECE = 1 << 32
# This byte never occurs in UTF-8.
_PADDING = b"\xff"


def count_tokens(prompt: str) -> int:
    return max(1, math.ceil(len(prompt.encode()) / BYTES_PER_TOKEN))


def encode(prompt: str) -> list[int]:
    count = count_tokens(prompt)
    data = prompt.encode().ljust(count * BYTES_PER_TOKEN, _PADDING)
    return [_FIRST_PIECE + piece for piece in struct.unpack(f"<{count}I", data)]


def decode(token_ids: Sequence[int]) -> str:
    return b"".join(map(_token_bytes, token_ids)).decode(errors="replace")


def decode_words(token_ids: Sequence[int]) -> str:
    return "".join([WORDS[(token - FIRST_WORD) % len(WORDS)] for token in token_ids])


def is_word(token: int) -> bool:
    return FIRST_WORD <= token < FIRST_WORD + len(WORDS)


def _token_bytes(token: int) -> bytes:
    if is_word(token):
        return WORDS[token - FIRST_WORD].encode()
    if _FIRST_PIECE <= token < 2 * _FIRST_PIECE:
        return struct.pack("<I", token - _FIRST_PIECE).rstrip(_PADDING)
    # Decode a real model's token id to text that counts as one token.
    return b"%04x" % (token % 0x10000)
