"""An engine with no model: it has an accelerator's slots, timing and cache, at almost no cost."""

import asyncio
from collections.abc import AsyncGenerator, Iterator

from queue_service.bodies import EMBEDDINGS
from queue_service.engines import responses
from queue_service.engines.protocol import (
    Answer,
    Attempt,
    Delta,
    EngineDeadError,
    Load,
    PassingError,
)
from queue_service.engines.simulated.cache import PrefixCache
from queue_service.engines.simulated.model import (
    count_tokens,
    embed,
    generate,
    prompt_texts,
)
from queue_service.engines.simulated.slots import Slots
from queue_service.settings.engines import SimulatedArgs

# An accelerator reads a prompt about this many times faster than it writes one answer.
_PREFILL_SPEEDUP = 200

Script = Iterator[tuple[float, Delta | Answer]]
"""What an attempt yields, each with its seconds from the moment that it got a slot."""


class SimulatedEngine:
    revision = "simulated"

    def __init__(self, args: SimulatedArgs) -> None:
        self.slots = args.slots
        self._args = args
        self._slots = Slots(args.slots)
        self._cache = PrefixCache(args.cache_tokens)
        self._death: str | None = "The engine has not started."
        self._passing_faults = 0
        prefill = args.prefill_token_seconds
        self._prefill = args.token_seconds / _PREFILL_SPEEDUP if prefill is None else prefill

    async def start(self) -> None:
        await asyncio.sleep(self._args.start_seconds)
        self._death = self._args.faults.start_error
        self._check_alive()

    async def run(self, attempt: Attempt) -> AsyncGenerator[Delta | Answer]:
        self._check_alive()
        prompts = prompt_texts(attempt.body)
        started = due = await self._slots.take()
        try:
            self._check_alive()
            self._inject_faults(prompts)
            write = self._embed if attempt.url == EMBEDDINGS else self._generate
            for seconds, event in write(attempt, prompts):
                due = started + seconds
                await self._slots.sleep_until(due)
                self._check_alive()
                if isinstance(event, Answer):
                    break
                yield event
        finally:
            self._slots.release(due)
        # After the release: the slot is free once the work is done, however slow the reader is.
        yield event

    async def load(self) -> Load:
        self._check_alive()
        return Load(running=self._slots.running, waiting=self._slots.waiting)

    async def stop(self) -> None:
        self._die("The engine was stopped.")

    def _generate(self, attempt: Attempt, prompts: list[str]) -> Script:
        outputs = [generate(prompt, attempt.body, self._args) for prompt in prompts]
        tokens = sum(map(count_tokens, prompts))
        cached = sum(self._cache.use(attempt.tenant, prompt) for prompt in prompts)
        prefill, step = (tokens - cached) * self._prefill, self._args.token_seconds
        first, start = outputs[0], 0
        for end in self._delta_ends(len(first.token_ids)):
            delta = Delta(first.text_between(start, end), tuple(first.token_ids[start:end]))
            yield prefill + end * step, delta
            start = end
        choices = [output.choice for output in outputs for _ in range(attempt.body.get("n") or 1)]
        longest = max(choice.tokens for choice in choices)
        yield prefill + longest * step, responses.generation(attempt, choices, tokens, cached)

    def _embed(self, attempt: Attempt, prompts: list[str]) -> Script:
        vectors = [embed(prompt, attempt.body, self._args) for prompt in prompts]
        tokens = sum(map(count_tokens, prompts))
        seconds = tokens * self._prefill + self._args.token_seconds
        yield seconds, responses.embeddings(attempt, vectors, tokens)

    def _delta_ends(self, tokens: int) -> list[int]:
        """The first token goes out alone, and the rest in groups, which cost less."""
        if not self._args.token_seconds:
            return [tokens]
        group = max(1, round(min(tokens, self._args.delta_seconds / self._args.token_seconds)))
        return [*range(1, tokens, group), tokens]

    def _inject_faults(self, prompts: list[str]) -> None:
        faults = self._args.faults
        if faults.kill_marker and any(faults.kill_marker in prompt for prompt in prompts):
            self._die("A prompt held the marker that kills the simulated engine.")
            self._check_alive()
        if faults.passing_marker and any(faults.passing_marker in prompt for prompt in prompts):
            self._passing_faults += 1
            if faults.passing_times is None or self._passing_faults <= faults.passing_times:
                raise PassingError("The prompt held the marker for a simulated passing fault.")

    def _die(self, cause: str) -> None:
        self._death = self._death or cause
        self._slots.wake_all()

    def _check_alive(self) -> None:
        if self._death:
            raise EngineDeadError(self._death)
