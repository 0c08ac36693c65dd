"""Read the texts of a request to /v1/rerank or /v1/score, and build its answer as vLLM does."""

import time
from collections.abc import Iterable, Sequence
from typing import Any

from queue_service.engines import parameters
from queue_service.engines.parameters import CONTEXT_EXCEEDED, Body
from queue_service.engines.protocol import Answer, Attempt, BadRequestError
from queue_service.protocol import scoring
from queue_service.protocol.bodies import RERANK

LIMITS = ("max_tokens_per_query", "max_tokens_per_doc")
"""In the order of `texts`."""


def texts(body: Body) -> list[list[str]]:
    """The queries and the documents, without any media."""
    return [
        [each if isinstance(each, str) else parameters.message_text(each) for each in side]
        for side in scoring.sides(body)
    ]


def pair_limit(body: Body, context: int) -> int | None:
    """How many tokens of a pair `truncate_prompt_tokens` keeps."""
    limit: int | None = body.get("truncate_prompt_tokens")
    return context if limit == -1 else limit


def too_long(index: int, context: int) -> BadRequestError:
    return BadRequestError(
        CONTEXT_EXCEEDED,
        f"The document at index {index} and its query have more than the model's maximum context "
        f"length of {context} tokens. Shorten them, or set truncate_prompt_tokens to -1.",
    )


def answer(attempt: Attempt, scores: Sequence[float], prompt_tokens: int) -> Answer:
    """`scores` has one for each document, in order."""
    usage = {"prompt_tokens": prompt_tokens, "total_tokens": prompt_tokens}
    return Answer(response(attempt, enumerate(scores)) | {"usage": usage})


def response(attempt: Attempt, scores: Iterable[tuple[int, float]]) -> dict[str, Any]:
    """The answer without its usage, from the documents' indexes and scores."""
    body, in_order = attempt.body, sorted(scores)
    head = {"id": f"score-{attempt.id}", "model": body.get("model")}
    if attempt.url != RERANK:
        data = [{"index": index, "object": "score", "score": score} for index, score in in_order]
        return head | {"object": "list", "created": int(time.time()), "data": data}
    best = sorted(in_order, key=lambda scored: -scored[1])[: body.get("top_n") or None]
    _, documents = scoring.sides(body)
    shows_documents = body.get("return_documents") is not False
    results = [
        {"index": index}
        | ({"document": _document(documents[index])} if shows_documents else {})
        | {"relevance_score": score}
        for index, score in best
    ]
    return head | {"results": results}


def _document(given: scoring.Input) -> dict[str, Any]:
    if isinstance(given, str):
        return {"text": given, "multi_modal": None}
    return {"text": None, "multi_modal": given["content"]}
