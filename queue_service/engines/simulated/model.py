"""What the simulated engine says: a pure function of the prompt, so that a test can check it."""

import hashlib
import itertools
import math
import struct
from typing import NamedTuple

from queue_service.engines import parameters
from queue_service.engines.parameters import Body
from queue_service.engines.protocol import BadRequestError
from queue_service.engines.responses import Choice
from queue_service.settings.engines import SimulatedArgs

CHARACTERS_PER_TOKEN = 4
DIMENSIONS = 32
MAX_DIMENSIONS = 4096

_SYLLABLES = [a + b for a in "bdfgklmnprstv" for b in "aeiou"]
# A prime number of words: any stride then visits them all, so a gap or a repeat shows in the text.
_WORDS = [f" {a}{b}" for a, b in itertools.product(_SYLLABLES, repeat=2)][:4093]
_WORD_LENGTH = len(_WORDS[0])
_DEFAULTS = SimulatedArgs()


class Output(NamedTuple):
    token_ids: list[int]
    choice: Choice

    def text_between(self, start: int, end: int) -> str:
        return self.choice.text[start * _WORD_LENGTH : end * _WORD_LENGTH]


def expected_text(body: Body, args: SimulatedArgs = _DEFAULTS) -> str:
    """The first choice's text for a chat or completion body.

    A flat `{"prompt": …}` gives the same as a chat with that one message.
    """
    return generate(prompt_texts(body)[0], body, args).choice.text


def prompt_texts(body: Body) -> list[str]:
    if "messages" in body:
        return ["\n".join(map(parameters.message_text, body["messages"]))]
    return [p if isinstance(p, str) else _spell(p) for p in parameters.prompts(body)]


def count_tokens(prompt: str) -> int:
    return max(1, math.ceil(len(prompt) / CHARACTERS_PER_TOKEN))


def generate(prompt: str, body: Body, args: SimulatedArgs) -> Output:
    limit = parameters.output_limit(body, count_tokens(prompt), args.context_tokens)
    first, stride, draw = struct.unpack("<3I", _digest(prompt, 12))
    natural = math.inf if body.get("ignore_eos") else _natural_length(draw / 2**32, args)
    stride = 1 + stride % (len(_WORDS) - 1)
    places = range(first, first + stride * int(min(natural, limit)), stride)
    token_ids = [place % len(_WORDS) for place in places]
    text = "".join([_WORDS[token] for token in token_ids])
    if found := [
        (at + len(s), at) for s in parameters.stop_strings(body) if (at := text.find(s)) >= 0
    ]:
        end, start = min(found)
        tokens = math.ceil(end / _WORD_LENGTH)
        return Output(token_ids[:tokens], Choice(text[:start], "stop", tokens))
    return Output(token_ids, Choice(text, "length" if natural > limit else "stop", len(token_ids)))


def embed(prompt: str, body: Body, args: SimulatedArgs) -> list[float]:
    """A unit vector."""
    if count_tokens(prompt) > args.context_tokens:
        raise parameters.too_long(count_tokens(prompt), args.context_tokens)
    dimensions = body.get("dimensions") or DIMENSIONS
    if dimensions > MAX_DIMENSIONS:
        message = f"`dimensions` is at most {MAX_DIMENSIONS} for this model."
        raise BadRequestError("unsupported_parameter", message)
    values = [byte - 127.5 for byte in _digest(prompt, dimensions)]
    norm = math.hypot(*values)
    return [value / norm for value in values]


def _natural_length(draw: float, args: SimulatedArgs) -> int:
    """Log-uniform, which has a long tail as real answers do."""
    low, high = args.min_output_tokens, args.max_output_tokens
    return min(high, int(low * math.pow((high + 1) / low, draw)))


def _spell(token_ids: list[int]) -> str:
    """Text that counts as the same number of tokens."""
    return "".join(f"{token % 0x10000:04x}" for token in token_ids)


def _digest(prompt: str, size: int) -> bytes:
    return hashlib.shake_128(prompt.encode()).digest(size)
