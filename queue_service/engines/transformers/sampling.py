"""Choose each request's next token by its own parameters.

The library's per-request processors sort the whole vocabulary twice for every row, asked or not,
have no seed, and let one row of NaNs kill the batch.
"""

import random
import secrets
from dataclasses import dataclass
from typing import Self

import torch

from queue_service.engines.parameters import Body

# Below this, dividing by the temperature overflows, and the draw is greedy anyway.
_GREEDY_BELOW = 1e-5


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int

    @classmethod
    def of(cls, body: Body) -> Self:
        temperature, top_p, seed = body.get("temperature"), body.get("top_p"), body.get("seed")
        return cls(
            temperature=1.0 if temperature is None else temperature,
            top_p=1.0 if top_p is None else top_p,
            top_k=max(0, body.get("top_k") or 0),
            min_p=body.get("min_p") or 0.0,
            seed=secrets.randbits(63) if seed is None else seed,
        )

    def choose(self, logits: torch.Tensor, position: int) -> int:
        if self.temperature < _GREEDY_BELOW:
            return int(logits.argmax())
        odds = torch.softmax(logits.cpu() / self.temperature, dim=-1).nan_to_num(0)
        tokens = None
        if self.top_k or self.top_p < 1:
            odds, tokens = odds.topk(min(self.top_k or len(odds), len(odds)))
            odds[1:] *= odds.cumsum(0)[:-1] < self.top_p * odds.sum()
        if self.min_p:
            odds *= odds >= self.min_p * odds.max()
        place = self._draw(odds, position)
        return place if tokens is None else int(tokens[place])

    def _draw(self, odds: torch.Tensor, position: int) -> int:
        """The draw depends on the seed and the position alone, and so not on the batch."""
        uniform = random.Random(f"{self.seed}/{position}").random()
        totals = odds.double().cumsum(0)
        return min(int(torch.searchsorted(totals, totals[-1] * uniform, right=True)), len(odds) - 1)
