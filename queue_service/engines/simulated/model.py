"""The simulated model. Its output is a pure function of the prompt, so tests can predict it."""

import hashlib
import math
import struct
from typing import NamedTuple

from queue_service.engines import parameters, scores
from queue_service.engines.parameters import Body
from queue_service.engines.protocol import BadRequestError, Checkpoint
from queue_service.engines.responses import Choice
from queue_service.engines.simulated import structured
from queue_service.engines.simulated.vocabulary import (
    FIRST_WORD,
    WORD_LENGTH,
    WORDS,
    count_tokens,
    decode,
    decode_words,
    encode,
)
from queue_service.protocol import scoring
from queue_service.settings.engines import SimulatedArgs

DIMENSIONS = 32
MAX_DIMENSIONS = 4096

EMPTY_CHECKPOINT = Checkpoint("", ())
_DEFAULTS = SimulatedArgs()


class Generation(NamedTuple):
    """A complete answer and its token ids."""

    token_ids: list[int]
    choice: Choice
    function: str | None = None
    """The function that it calls, in which case the choice's text is the arguments."""


def expected_text(body: Body, args: SimulatedArgs = _DEFAULTS) -> str:
    """Return the first choice's text for a chat or completion body.

    A flat `{"prompt": …}` has the same answer as a chat with that one message. For a forced tool
    call, this returns the arguments.
    """
    return generate(prompt_texts(body, args)[0], body, args).choice.text


def prompt_texts(body: Body, args: SimulatedArgs = _DEFAULTS) -> list[str]:
    if "messages" in body:
        texts = ["\n".join(map(parameters.message_text, body["messages"]))]
    elif scoring.names_in(body):
        return [text for side in scores.texts(body) for text in side]
    else:
        texts = [p if isinstance(p, str) else decode(p) for p in parameters.prompts(body)]
    if limit := parameters.prompt_limit(body, args.longest_request):
        side = parameters.truncation_side(body)
        return [decode(parameters.truncated(encode(text), limit, side)) for text in texts]
    return texts


def generate(
    prompt: str, body: Body, args: SimulatedArgs, checkpoint: Checkpoint = EMPTY_CHECKPOINT
) -> Generation:
    """Generate the complete answer. The checkpoint is trusted, so a wrong one changes the text."""
    limit = parameters.output_limit(body, count_tokens(prompt), args.longest_request)
    first, stride, draw = struct.unpack("<3I", _digest(prompt, 12))
    natural = math.inf if body.get("ignore_eos") else _natural_length(draw / 2**32, args)
    if wanted := structured.answer(prompt, body):
        natural = max(1, math.ceil(len(wanted.text) / WORD_LENGTH))
    stride = 1 + stride % (len(WORDS) - 1)
    if checkpoint.token_ids:
        first = checkpoint.token_ids[-1] - FIRST_WORD + stride
    left = int(min(natural, limit)) - len(checkpoint.token_ids)
    positions = range(first, first + stride * left, stride)
    token_ids = [
        *checkpoint.token_ids,
        *[FIRST_WORD + position % len(WORDS) for position in positions],
    ]
    text, reason = decode_words(token_ids), "length" if natural > limit else "stop"
    if wanted:
        text = wanted.text[: len(text)]
    stop = ""
    if found := parameters.find_stop(text, parameters.stop_strings(body)):
        at, stop = found
        text, reason = text[:at], "stop"
        del token_ids[math.ceil((at + len(stop)) / WORD_LENGTH) :]
    text = (prompt if body.get("echo") else "") + checkpoint.text + text[len(checkpoint.text) :]
    choice = Choice(text, reason, len(token_ids), stop=stop)
    return Generation(token_ids, choice, wanted and wanted.function)


def embed(prompt: str, body: Body, args: SimulatedArgs) -> list[float]:
    """Return a unit vector derived from the prompt."""
    if count_tokens(prompt) > args.longest_request:
        raise parameters.too_long(count_tokens(prompt), args.longest_request)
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


def _digest(prompt: str, size: int) -> bytes:
    return hashlib.shake_128(prompt.encode()).digest(size)
