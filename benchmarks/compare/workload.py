"""What every side is asked, and what it must answer."""

import random
import string
from typing import Any

from queue_service.engines import responses
from queue_service.engines.protocol import Attempt
from queue_service.engines.simulated.model import generate, prompt_texts
from queue_service.engines.simulated.vocabulary import count_tokens
from queue_service.protocol.bodies import CHAT
from queue_service.settings.engines import SimulatedArgs

MODEL = "chat"
PROMPT_BYTES = 1000

INSTANT = SimulatedArgs(
    slots=2048, token_seconds=0, min_output_tokens=16, max_output_tokens=16, cache_tokens=0
)
"""An engine that takes no time."""

ACCELERATOR = SimulatedArgs(
    slots=256,
    token_seconds=0.02,
    min_output_tokens=16,
    max_output_tokens=1024,
    cache_tokens=0,
    delta_seconds=0,
)
"""Lengths are log-uniform with a mean of 242, so it ends about 52 requests a second.

Like vLLM, it streams an event for each token.
"""


def prompts(count: int, seed: int) -> list[str]:
    """Distinct, and of random words, so that no side gains much by compressing them."""
    draw = random.Random(seed)
    words = ["".join(draw.choices(string.ascii_lowercase, k=7)) for _ in range(20_000)]
    return [" ".join(draw.choices(words, k=PROMPT_BYTES // 8)) for _ in range(count)]


def body(prompt: str) -> dict[str, Any]:
    return {"model": MODEL, "messages": [{"role": "user", "content": prompt}]}


def answer(asked: dict[str, Any], args: SimulatedArgs = INSTANT) -> dict[str, Any]:
    """The simulated engine's response to a body, at once. This is a job queue's task."""
    [prompt] = prompt_texts(asked)
    choice = generate(prompt, asked, args).choice
    attempt = Attempt("peer", "default", CHAT, asked)
    return responses.generation(attempt, [choice], count_tokens(prompt), 0).response


def text_of(response: dict[str, Any]) -> str:
    return str(response["choices"][0]["message"]["content"])
