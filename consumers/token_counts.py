"""The tokens that a claimed request has used, for where no answer's `usage` tells."""

import math
from typing import Any

import orjson

from queue_service.engines.protocol import Delta
from queue_service.ledger.claims import Claim
from queue_service.usage import Usage, estimate

_PROMPT_FIELDS = ("messages", "prompt", "input", "instructions", "suffix", "tools", "functions")


class TokenCount:
    """It counts the attempt that got furthest. What another attempt does again counts once."""

    def __init__(self, claim: Claim) -> None:
        self._claim = claim
        self._input = claim.used.input_tokens
        self._most_output = claim.used.output_tokens
        self._output = 0
        self._is_read = False

    @property
    def so_far(self) -> Usage:
        """Until its first output a request may be waiting in the engine, and has used nothing."""
        if self._is_read and not self._input:
            self._input = self._estimate_input()
        return Usage(self._input, 0, max(self._most_output, self._output), 0)

    def begin(self, resumed_tokens: int) -> None:
        self._most_output, self._output = max(self._most_output, self._output), resumed_tokens

    def add(self, delta: Delta) -> None:
        self._is_read = True
        self._input = delta.prompt_tokens or self._input
        self._output += len(delta.token_ids or ()) if delta.made is None else delta.made

    def of_answer(self, response: dict[str, Any]) -> Usage:
        """The response's own figures, with ours for any that it lacks."""
        used = Usage.of(response)
        if not used.input_tokens:
            used = used._replace(input_tokens=self._input or self._estimate_input())
        if not used.output_tokens and response.get("choices") and not _states_output(response):
            used = used._replace(output_tokens=self._output or _estimate_output(response))
        return used

    def _estimate_input(self) -> int:
        body = orjson.loads(self._claim.body)
        return math.ceil(estimate([body.get(name) for name in _PROMPT_FIELDS]))


def _states_output(response: dict[str, Any]) -> bool:
    """A completion with `max_tokens: 0` rightly has none, but some servers give zeros for all."""
    usage = response.get("usage")
    return isinstance(usage, dict) and "completion_tokens" in usage and any(usage.values())


def _estimate_output(response: dict[str, Any]) -> int:
    choices = [choice for choice in response["choices"] if isinstance(choice, dict)]
    return math.ceil(estimate([choice.get("message") or choice.get("text") for choice in choices]))
