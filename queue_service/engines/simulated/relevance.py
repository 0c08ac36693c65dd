"""The simulated model's scores: from 0 to 1, by the share of a query's words in a document."""

import re
import zlib
from typing import NamedTuple

from queue_service.engines import parameters, scores
from queue_service.engines.parameters import Body
from queue_service.engines.simulated.vocabulary import BYTES_PER_TOKEN, count_tokens
from queue_service.protocol import scoring
from queue_service.settings.engines import SimulatedArgs


class Scored(NamedTuple):
    """One pair's score and length."""

    score: float
    tokens: int


class _Text(NamedTuple):
    words: set[str]
    checksum: int
    tokens: int


def score_pairs(body: Body, args: SimulatedArgs) -> list[Scored]:
    context, side = args.longest_request, body.get("truncation_side") or "right"
    limit = scores.pair_limit(body, context)
    queries, documents = (
        [_read(_cut(_cut(text, body.get(name), "right"), limit, side), context) for text in texts]
        for name, texts in zip(scores.LIMITS, scores.texts(body), strict=True)
    )
    scored = []
    for index, (query, document) in enumerate(scoring.pairs(queries, documents)):
        tokens = query.tokens + document.tokens
        if (tokens := min(tokens, limit or tokens)) > context:
            raise scores.too_long(index, context)
        tie_breaker = (query.checksum ^ document.checksum) / 2**32
        shared = len(query.words & document.words)
        scored.append(Scored((shared + tie_breaker) / (len(query.words) + 1), tokens))
    return scored


def _cut(text: str, tokens: int | None, side: str) -> str:
    return parameters.truncated(text, tokens * BYTES_PER_TOKEN if tokens else None, side)


def _read(text: str, context: int) -> _Text:
    words = re.findall(r"\w+", _cut(text, context, "right").lower())
    return _Text(set(words), zlib.crc32(text.encode()), count_tokens(text))
