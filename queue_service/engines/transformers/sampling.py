"""Sample each request's next token with that request's own parameters."""

import random
import secrets
from dataclasses import dataclass
from typing import Self

import torch

from queue_service.engines.parameters import Body

# Below this, dividing by the temperature overflows, and sampling is greedy anyway.
_GREEDY_BELOW = 1e-5


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """One request's sampling parameters, with OpenAI's defaults."""

    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int

    @classmethod
    def from_body(cls, body: Body) -> Self:
        temperature, top_p, seed = body.get("temperature"), body.get("top_p"), body.get("seed")
        return cls(
            temperature=1.0 if temperature is None else temperature,
            top_p=1.0 if top_p is None else top_p,
            top_k=max(0, body.get("top_k") or 0),
            min_p=body.get("min_p") or 0.0,
            seed=secrets.randbits(63) if seed is None else seed,
        )

    def sample(self, logits: torch.Tensor, position: int) -> int:
        if self.temperature < _GREEDY_BELOW:
            return int(logits.argmax())
        probs = torch.softmax(logits / self.temperature, dim=-1).nan_to_num(0)
        tokens = None
        if self.top_k or self.top_p < 1:
            probs, tokens = probs.topk(min(self.top_k or len(probs), len(probs)))
            probs[1:] *= probs.cumsum(0)[:-1] < self.top_p * probs.sum()
        if self.min_p:
            probs *= probs >= self.min_p * probs.max()
        index = self._draw(probs, position)
        return index if tokens is None else int(tokens[index])

    def _draw(self, probs: torch.Tensor, position: int) -> int:
        """Draw an index. It depends only on the seed and the position, never on the batch."""
        uniform = random.Random(f"{self.seed}/{position}").random()
        totals = probs.double().cumsum(0)
        return min(
            int(torch.searchsorted(totals, totals[-1] * uniform, right=True)), len(probs) - 1
        )
