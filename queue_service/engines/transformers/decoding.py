"""Choose one sequence's tokens: apply its bias, penalties and grammar, and then sample."""

from collections import Counter
from collections.abc import Sequence

import torch
from llguidance import LLMatcher

from queue_service.engines.parameters import Body
from queue_service.engines.transformers import logprobs
from queue_service.engines.transformers.sampling import SamplingParams


class Decoder:
    """The batching thread calls `choose` once for each token, in order."""

    def __init__(
        self,
        body: Body,
        prompt: Sequence[int],
        end_tokens: list[int],
        matcher: LLMatcher | None = None,
        top_logprobs: int | None = None,
    ) -> None:
        self.end_tokens = end_tokens
        self._matcher = matcher
        self.failure = ""
        """Why the grammar can't go on. One that is too complex only fails as it runs."""
        self.steps: list[logprobs.Step] = []
        self._sampling = SamplingParams.from_body(body)
        self._penalties = _Penalties(body, prompt)
        self._top_logprobs = top_logprobs

    def choose(self, logits: torch.Tensor, position: int) -> int:
        token = self._sampling.sample(self._masked(self._penalties.apply(logits)), position)
        self._penalties.counts[token] += 1
        if token not in self.end_tokens:
            if self._matcher:
                self._matcher.consume_token(token)
            if self._top_logprobs is not None:
                self.steps.append(logprobs.step(logits, token, self._top_logprobs))
        if self._matcher:
            self.failure = self._matcher.get_error()
        return token

    def _masked(self, logits: torch.Tensor) -> torch.Tensor:
        if self._matcher is None:
            return logits
        allowed = bytearray(self._matcher.compute_logit_bias())
        if self._matcher.is_accepting():
            for token in self.end_tokens:
                allowed[token] = 1
        mask = torch.frombuffer(allowed, dtype=torch.uint8).to(logits.device, torch.bool)
        return logits.where(mask, -torch.inf)


class _Penalties:
    """As in vLLM, `repetition_penalty` also counts the prompt, and the others only the answer."""

    def __init__(self, body: Body, prompt: Sequence[int]) -> None:
        self.counts: Counter[int] = Counter()
        self._bias = {int(token): by for token, by in (body.get("logit_bias") or {}).items()}
        self._presence: float = body.get("presence_penalty") or 0
        self._frequency: float = body.get("frequency_penalty") or 0
        self._repetition: float = body.get("repetition_penalty") or 1
        self._prompt = set(prompt) if self._repetition != 1 else set()

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        logits = _add(logits, self._bias)
        if self._repetition != 1:
            tokens = torch.tensor([*self._prompt.union(self.counts)], device=logits.device)
            seen, by = logits[tokens], self._repetition
            scaled = torch.where(seen > 0, seen / by, seen * by).nan_to_num()
            logits = logits.index_put((tokens,), scaled)
        if self._presence or self._frequency:
            costs = {t: -self._presence - self._frequency * n for t, n in self.counts.items()}
            logits = _add(logits, costs)
        return logits


def _add(logits: torch.Tensor, amounts: dict[int, float]) -> torch.Tensor:
    if not amounts:
        return logits
    tokens = torch.tensor(list(amounts), device=logits.device)
    return logits.index_add(0, tokens, logits.new_tensor(list(amounts.values())))
