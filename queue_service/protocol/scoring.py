"""Read the queries and documents of a body for /v1/rerank or /v1/score."""

from collections.abc import Sequence
from typing import TypeVar

from queue_service.protocol.body_fields import Object

T = TypeVar("T")

Input = str | Object
"""A text, or `{"content": […]}` with the parts of a chat message."""

SCORE_NAMES = (
    *(("queries", "documents"), ("queries", "items")),
    *(("text_1", "text_2"), ("data_1", "data_2")),
)
"""vLLM has had several names for the two sides of /v1/score, and takes them all."""
_NAMES = (("query", "documents"), *SCORE_NAMES)


def names_in(body: Object) -> tuple[str, ...]:
    """The fields that hold the queries and the documents. Empty for another endpoint's body."""
    return next(((a, b) for a, b in _NAMES if None not in (body.get(a), body.get(b))), ())


def sides(body: Object) -> list[list[Input]]:
    """The queries and the documents, as two lists."""
    values = (body[name] for name in names_in(body))
    return [value if isinstance(value, list) else [value] for value in values]


def inputs(body: Object) -> list[Input]:
    return [each for side in sides(body) for each in side]


def pairs(queries: Sequence[T], documents: Sequence[T]) -> list[tuple[T, T]]:
    """One query goes with every document. Otherwise they are paired in order."""
    repeats = len(documents) if len(queries) == 1 else 1
    return list(zip([*queries] * repeats, documents, strict=True))
