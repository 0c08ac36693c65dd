"""An engine with no model: it has an accelerator's slots, timing and cache, at almost no cost."""

import asyncio
import math
import os
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import NamedTuple

from queue_service.engines import parameters, responses
from queue_service.engines.protocol import (
    Answer,
    Attempt,
    Checkpoint,
    Delta,
    EngineDeadError,
    Load,
    PassingError,
    Restart,
)
from queue_service.engines.resuming import is_resumable
from queue_service.engines.simulated.cache import PrefixCache
from queue_service.engines.simulated.model import NOTHING_YET, embed, generate, prompt_texts
from queue_service.engines.simulated.scheduler import Batch, Sequence, Slots
from queue_service.engines.simulated.trace import Trace
from queue_service.engines.simulated.vocabulary import WORD_LENGTH, count_tokens
from queue_service.protocol.bodies import EMBEDDINGS
from queue_service.settings.engines import SimulatedArgs

# An accelerator reads a prompt about this many times faster than it writes one answer.
_PREFILL_SPEEDUP = 200
_SEGFAULT_STATUS = 139


class LastDelta(Delta):
    """The one that ends the first choice, which vLLM sends together with the finish reason."""


class _Step(NamedTuple):
    seconds: float
    """From the moment that the attempt got a slot, if nothing hinders it."""
    made: int
    """The tokens that this attempt has made by then."""
    event: Delta | Answer
    tokens: range = range(0)


class SimulatedEngine:
    def __init__(self, args: SimulatedArgs, revision: str | None = None) -> None:
        self.revision = revision or "simulated"
        self.slots = args.slots
        self._args = args
        self._slots = Slots(args.slots)
        self._cache = PrefixCache(args.cache_tokens)
        self._death: str | None = "The engine has not started."
        self._passing_faults = 0
        self._stalled = False
        self._progress = 0
        self._trace: Trace | None = None
        prefill = args.prefill_token_seconds
        self._prefill = args.token_seconds / _PREFILL_SPEEDUP if prefill is None else prefill
        is_batched = args.kv_tokens or args.batch_token_seconds
        self._batch = Batch(args, self._prefill) if is_batched else None

    async def start(self) -> None:
        await asyncio.sleep(self._args.start_seconds)
        if folder := self._args.trace_folder:
            try:
                self._trace = Trace(folder)
            except OSError as error:
                raise EngineDeadError(f"Can't write to trace_folder: {error}") from None
        self._death = self._args.faults.start_error
        self._check_alive()

    async def run(self, attempt: Attempt) -> AsyncGenerator[Restart | Delta | Answer]:
        self._check_alive()
        prompts = prompt_texts(attempt.body, self._args)
        given = attempt.checkpoint or NOTHING_YET
        if attempt.checkpoint and not is_resumable(attempt.url, attempt.body):
            given = NOTHING_YET
            yield Restart()
        timed = self._in_batch(self._batch, attempt, given) if self._batch else None
        async with aclosing(timed or self._in_slot(attempt, given)) as steps:
            async for *_, event, tokens in steps:
                if isinstance(event, Answer):
                    break
                if self._trace and tokens:
                    self._trace.note(prompts[0], tokens.start, tokens.stop)
                yield event
        # After the release: the slot is free once the work is done, however slow the reader is.
        yield event

    async def load(self) -> Load:
        self._check_alive()
        # A prompt is read in one long sleep, and that is work too.
        if (self._batch or self._slots).running and not self._stalled:
            self._progress += 1
        if batch := self._batch:
            figures = batch.running, batch.waiting, batch.cache_usage, batch.preemptions
            return Load(*figures, self._progress)
        return Load(self._slots.running, self._slots.waiting, progress=self._progress)

    async def stop(self) -> None:
        self._die("The engine was stopped.")
        if self._trace:
            self._trace.close()

    async def _in_slot(self, attempt: Attempt, given: Checkpoint) -> AsyncGenerator[_Step]:
        started = due = await self._slots.take()
        try:
            for step in self._script(attempt, given):
                due = started + step.seconds
                await self._work_until(due)
                yield step
        finally:
            self._slots.release(due)

    async def _in_batch(
        self, batch: Batch, attempt: Attempt, given: Checkpoint
    ) -> AsyncGenerator[_Step]:
        steps = list(self._script(attempt, given))
        seconds, length, *_ = steps[-1]
        prompts = prompt_texts(attempt.body, self._args)
        context = max(map(count_tokens, prompts)) + len(given.token_ids)
        # An embedding may fill the context, and its one step needs no further place.
        context = min(context, self._args.longest_request - max(length, 1))
        sequence = Sequence(context, length, seconds - length * self._args.token_seconds)
        batch.add(sequence)
        try:
            for step in steps:
                await batch.reach(sequence, step.made)
                await self._work_until(0)
                yield step
        finally:
            batch.remove(sequence)

    async def _work_until(self, due: float) -> None:
        await self._slots.sleep_until(due)
        if self._stalled and not self._death:
            await self._slots.sleep_until(math.inf)
        self._check_alive()
        self._progress += 1

    def _script(self, attempt: Attempt, given: Checkpoint) -> Iterator[_Step]:
        self._check_alive()
        self._inject_faults(prompts := prompt_texts(attempt.body, self._args))
        if attempt.url == EMBEDDINGS:
            return self._embed(attempt, prompts)
        return self._generate(attempt, prompts, given)

    def _generate(self, attempt: Attempt, prompts: list[str], given: Checkpoint) -> Iterator[_Step]:
        outputs = [generate(prompt, attempt.body, self._args, given) for prompt in prompts]
        tokens, done = sum(map(count_tokens, prompts)), len(given.token_ids)
        cached = sum(self._cache.use(attempt.tenant, prompt) for prompt in prompts)
        prefill, step = (tokens - cached + done) * self._prefill, self._args.token_seconds
        token_ids, text = outputs[0].token_ids, outputs[0].choice.text
        start, sent, held = done, len(given.text), parameters.held_characters(attempt.body)
        n = attempt.body.get("n") or 1
        for end in self._delta_ends(done, len(token_ids)):
            last = end == len(token_ids)
            upto = len(text) if last else max(sent, end * WORD_LENGTH - held)
            made = n * sum(len(output.token_ids[start:end]) for output in outputs)
            kind = LastDelta if last else Delta
            delta = kind(text[sent:upto], tuple(token_ids[start:end]), made, tokens)
            yield _Step(prefill + (end - done) * step, end - done, delta, range(start, end))
            start, sent = end, upto
        choices = [output.choice for output in outputs for _ in range(n)]
        made = max(choice.tokens for choice in choices) - done
        answer = responses.generation(attempt, choices, tokens, cached)
        yield _Step(prefill + made * step, made, answer)

    def _embed(self, attempt: Attempt, prompts: list[str]) -> Iterator[_Step]:
        vectors = [embed(prompt, attempt.body, self._args) for prompt in prompts]
        tokens = sum(map(count_tokens, prompts))
        seconds = tokens * self._prefill + self._args.token_seconds
        yield _Step(seconds, 1, responses.embeddings(attempt, vectors, tokens))

    def _delta_ends(self, done: int, tokens: int) -> list[int]:
        """The first token goes out alone, and the rest in groups, which cost less."""
        if not self._args.token_seconds:
            return [tokens]
        group = max(1, round(min(tokens, self._args.delta_seconds / self._args.token_seconds)))
        return [*range(done + 1, tokens, group), tokens]

    def _inject_faults(self, prompts: list[str]) -> None:
        faults = self._args.faults
        if _is_marked(prompts, faults.exit_marker):
            os._exit(_SEGFAULT_STATUS)
        if faults.dies_always:
            self._die("The simulated engine dies on every attempt.")
        if _is_marked(prompts, faults.kill_marker):
            self._die("A prompt held the marker that kills the simulated engine.")
        self._check_alive()
        self._stalled |= _is_marked(prompts, faults.stall_marker)
        if _is_marked(prompts, faults.passing_marker):
            self._passing_faults += 1
            if faults.passing_times is None or self._passing_faults <= faults.passing_times:
                raise PassingError("The prompt held the marker for a simulated passing fault.")

    def _die(self, cause: str) -> None:
        self._death = self._death or cause
        self._slots.wake_all()
        if self._batch:
            self._batch.stop()

    def _check_alive(self) -> None:
        if self._death:
            raise EngineDeadError(self._death)


def _is_marked(prompts: list[str], marker: str | None) -> bool:
    return marker is not None and any(marker in prompt for prompt in prompts)
