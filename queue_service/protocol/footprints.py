"""Estimate a request's memory footprint: the bytes of its body and of its expected answer.

A replica claims only as many requests as fit in `workers.max_bytes`. The answer's size is estimated
from the parameters that multiply it, since a few kilobytes can ask for a hundred megabytes.
"""

from typing import Any

from queue_service.protocol import bodies, scoring
from queue_service.protocol.usage import estimate

SMALL_BYTES = 64 << 10
"""A request up to this size is not counted, since `max_in_flight` already limits those."""
BULK_BYTES = 1 << 20
"""A single request above this size is scheduled as bulk work, so it delays no small one."""

_MAX_BYTES = 2**31 - 1
_BYTES_PER_TOKEN, _BYTES_PER_NUMBER, _BYTES_PER_LOGPROB = 4, 20, 80
_BYTES_PER_SCORE = 100
_DIMENSIONS = 3072
_TEXT_TOKENS = 4096
"""The cap on assumed output. Longer texts are rare and cheap, whatever `max_tokens` says."""
_LOGPROB_TOKENS = 1024
"""The assumed length of an answer that has logprobs and no token limit."""


def footprint(url: str | None, body: dict[str, Any], size: int) -> int:
    """`size` is the body's length as JSON."""
    try:
        answer = _answer_bytes(url, body, size)
    except (ValueError, TypeError, AttributeError):
        answer = 0  # The replica will refuse this body. It must not stop the admission of others.
    return min(size + max(int(answer), 0), _MAX_BYTES)


def output_limit(body: dict[str, Any]) -> int:
    """Return the most tokens that one answer may have, or 0 if the body doesn't say."""
    limit = (
        body.get("max_completion_tokens") or body.get("max_tokens") or body.get("max_output_tokens")
    )
    return int(limit) if isinstance(limit, int | float) else 0


def _answer_bytes(url: str | None, body: dict[str, Any], size: int) -> int:
    if url == bodies.EMBEDDINGS:
        numbers = _count(body.get("input")) * int(body.get("dimensions") or _DIMENSIONS)
        return numbers * _BYTES_PER_NUMBER
    if url in bodies.SCORING:
        queries, documents = scoring.sides(body)
        # An engine copies a single query into every pair.
        copies = (len(documents) - len(queries)) * int(min(estimate(queries), _TEXT_TOKENS))
        returned = size if url == bodies.RERANK and body.get("return_documents") is not False else 0
        return len(documents) * _BYTES_PER_SCORE + copies * _BYTES_PER_TOKEN + returned
    limit = output_limit(body)
    prompts, logprobs = _count(body.get("prompt")), _logprobs_per_token(body)
    tokens = (limit or _LOGPROB_TOKENS) if logprobs else min(limit or _TEXT_TOKENS, _TEXT_TOKENS)
    echoed = size // _BYTES_PER_TOKEN if body.get("echo") else 0
    in_all = int(body.get("n") or 1) * (prompts * tokens + echoed)
    return in_all * (_BYTES_PER_TOKEN + logprobs * _BYTES_PER_LOGPROB)


def _count(inputs: Any) -> int:
    """A text or a list of token ids is one input."""
    return len(inputs) if isinstance(inputs, list) and inputs and type(inputs[0]) is not int else 1


def _logprobs_per_token(body: dict[str, Any]) -> int:
    asked = body.get("logprobs")
    if type(asked) is int:
        return 1 + asked
    is_asked = asked or "message.output_text.logprobs" in (body.get("include") or ())
    return 1 + int(body.get("top_logprobs") or 0) if is_asked else 0
