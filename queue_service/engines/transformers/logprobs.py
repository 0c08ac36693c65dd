"""Record tokens' log probabilities, and list them as OpenAI does."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from queue_service.engines.parameters import Body
from queue_service.protocol.bodies import CHAT

_IMPOSSIBLE = -9999.0

BytesOf = Callable[[int], bytes]


class Logprob(NamedTuple):
    """A token and its log probability."""

    token: int
    value: float


class Step(NamedTuple):
    """The chosen token and the likeliest ones, by the model's own odds, as vLLM reports them."""

    chosen: Logprob
    top: list[Logprob]


def top_count(url: str, body: Body) -> int | None:
    """How many alternatives to list for each token, or None if the request wants no logprobs."""
    if url != CHAT:
        return body.get("logprobs")
    return body.get("top_logprobs") or 0 if body.get("logprobs") else None


def step(logits: torch.Tensor, chosen: int, count: int) -> Step:
    values = logits.log_softmax(-1).nan_to_num(_IMPOSSIBLE, neginf=_IMPOSSIBLE)
    top = values.topk(count)
    listed = list(map(Logprob, top.indices.tolist(), top.values.tolist()))
    return Step(Logprob(chosen, float(values[chosen])), listed)


def listed(url: str, steps: Sequence[Step], bytes_of: BytesOf) -> Body:
    def text(each: Logprob) -> str:
        return bytes_of(each.token).decode(errors="replace")

    def entry(each: Logprob) -> Body:
        return {"token": text(each), "logprob": each.value, "bytes": list(bytes_of(each.token))}

    if url == CHAT:
        content = [entry(s.chosen) | {"top_logprobs": list(map(entry, s.top))} for s in steps]
        return {"content": content, "refusal": None}
    tokens = [text(s.chosen) for s in steps]
    return {
        "tokens": tokens,
        "token_logprobs": [s.chosen.value for s in steps],
        "top_logprobs": [{text(e): e.value for e in (*s.top, s.chosen)} for s in steps],
        "text_offset": list(itertools.accumulate(map(len, tokens), initial=0))[:-1],
    }
