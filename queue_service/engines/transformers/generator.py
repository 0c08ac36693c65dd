"""Generate chat and completion responses with a causal language model."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM

from queue_service.engines import parameters, responses
from queue_service.engines.parameters import Body
from queue_service.engines.protocol import (
    Answer,
    Attempt,
    BadRequestError,
    Checkpoint,
    Delta,
    Restart,
)
from queue_service.engines.responses import Choice
from queue_service.engines.resuming import is_resumable
from queue_service.engines.transformers.batching import Batcher
from queue_service.engines.transformers.detokenizer import Detokenizer
from queue_service.engines.transformers.loading import load_model
from queue_service.engines.transformers.prompts import PromptTokenizer
from queue_service.engines.transformers.sampling import SamplingParams
from queue_service.engines.transformers.validation import check_parameters
from queue_service.protocol.bodies import CHAT, EMBEDDINGS
from queue_service.settings.engines import TransformersArgs
from queue_service.settings.prompt_format import PromptFormat


class Generator:
    """Runs a text model: tokenizes prompts, batches them, and decodes the output."""

    def __init__(
        self,
        folder: Path,
        args: TransformersArgs,
        prompt_format: PromptFormat | None,
        *,
        has_gpu: bool,
    ) -> None:
        model = load_model(AutoModelForCausalLM, folder, args, has_gpu=has_gpu)
        self._vocabulary = range(model.get_input_embeddings().num_embeddings)
        self._prompts = PromptTokenizer(folder, len(self._vocabulary), prompt_format)
        self._end_tokens = _end_tokens(model, self._prompts)
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self._context = min(positions or args.cache_tokens, args.cache_tokens)
        self._batcher = Batcher(model, args)

    @property
    def progress(self) -> int:
        return self._batcher.progress

    async def start(self) -> None:
        await self._batcher.start()

    async def run(self, attempt: Attempt) -> AsyncGenerator[Restart | Delta | Answer]:
        if attempt.url == EMBEDDINGS:
            message = "This model only generates text. It computes no embeddings."
            raise BadRequestError("unsupported_endpoint", message)
        prompts = await asyncio.to_thread(self._prepare, attempt)
        resumed = None
        if checkpoint := attempt.checkpoint:
            resumed = await asyncio.to_thread(self._replay, attempt, checkpoint, *prompts[0])
            yield Delta(resumed.text[len(checkpoint.text) :]) if resumed else Restart()
        choices: list[Choice] = []
        prompt_tokens = 0
        # Prompts run sequentially, because an attempt holds only one slot.
        for prompt, limit in prompts:
            prompt_tokens += len(prompt)
            output = resumed or self._new_output(attempt, prompt, limit)
            echo = self._echo(attempt.body, prompt)
            if echo and not choices:
                yield Delta(echo)
            async with aclosing(self._complete(attempt, prompt, output)) as deltas:
                async for delta in deltas:
                    shown = Delta("") if choices else delta
                    yield replace(
                        shown, new_tokens=len(delta.token_ids or ()), prompt_tokens=prompt_tokens
                    )
            choices.append(output.choice()._replace(text=echo + output.text))
        yield responses.generation(attempt, choices, prompt_tokens)

    def check_alive(self) -> None:
        self._batcher.check_alive()

    async def stop(self) -> None:
        await self._batcher.stop()

    def _prepare(self, attempt: Attempt) -> list[tuple[list[int], int]]:
        """Return each prompt's token ids and its output limit."""
        body, context = attempt.body, self._context
        check_parameters(body)
        if attempt.url == CHAT:
            prompts = [self._prompts.encode_chat(body, context)]
        else:
            prompts = [self._prompts.encode(p, body, context) for p in parameters.prompts(body)]
        return [(prompt, parameters.output_limit(body, len(prompt), context)) for prompt in prompts]

    def _echo(self, body: Body, prompt: list[int]) -> str:
        skip_special = body.get("skip_special_tokens") is not False
        return self._prompts.decode(prompt, skip_special=skip_special) if body.get("echo") else ""

    def _replay(
        self, attempt: Attempt, checkpoint: Checkpoint, prompt: list[int], limit: int
    ) -> "_Output | None":
        """Rebuild the output's state at the checkpoint, or return None if that is invalid."""
        tokens = checkpoint.token_ids
        is_known = all(token in self._vocabulary for token in tokens)
        if not (is_known and is_resumable(attempt.url, attempt.body)):
            return None
        output = self._new_output(attempt, prompt, limit)
        fits = output.add(tokens).token_ids == tokens and output.text.startswith(checkpoint.text)
        return output if fits else None

    async def _complete(
        self, attempt: Attempt, prompt: list[int], output: "_Output"
    ) -> AsyncGenerator[Delta]:
        if not output.remaining:
            return
        prompt, sampling = prompt + output.tokens, SamplingParams.from_body(attempt.body)
        stream = self._batcher.generate(
            attempt.tenant, prompt, output.remaining, output.end_tokens, sampling
        )
        async with aclosing(stream):
            async for tokens in stream:
                yield output.add(tokens)
                if not output.remaining:
                    break

    def _new_output(self, attempt: Attempt, prompt: list[int], limit: int) -> "_Output":
        body: Body = attempt.body
        skip_special = body.get("skip_special_tokens") is not False
        decode = partial(self._prompts.decode, skip_special=skip_special)
        # A completion continues its prompt, so its leading space must be kept.
        lead = prompt if attempt.url != CHAT or body.get("continue_final_message") else []
        ends = [] if body.get("ignore_eos") else self._end_tokens
        detokenizer = Detokenizer(decode, parameters.stop_strings(body), lead)
        return _Output(detokenizer, [*ends, *(body.get("stop_token_ids") or ())], limit)


class _Output:
    """One choice being generated. Tokens after a stop string are neither returned nor counted."""

    def __init__(self, detokenizer: Detokenizer, end_tokens: list[int], limit: int) -> None:
        self.end_tokens = end_tokens
        self.tokens: list[int] = []
        self._detokenizer = detokenizer
        self._limit = limit
        self._texts: list[str] = []
        self._ended = False

    @property
    def text(self) -> str:
        return "".join(self._texts)

    @property
    def remaining(self) -> int:
        """How many more tokens it can take."""
        return 0 if self._is_stopped() else self._limit - len(self.tokens)

    def add(self, tokens: Sequence[int]) -> Delta:
        text, before = "", len(self.tokens)
        for token in tokens:
            self.tokens.append(token)
            self._ended = token in self.end_tokens
            text += "" if self._ended else self._detokenizer.add(token)
            if not self.remaining:
                text += self._detokenizer.flush()
                break
        self._texts.append(text)
        return Delta(text, tuple(self.tokens[before:]))

    def choice(self) -> Choice:
        return Choice(self.text, "stop" if self._is_stopped() else "length", len(self.tokens))

    def _is_stopped(self) -> bool:
        return self._ended or self._detokenizer.stopped


def _end_tokens(model: Any, prompts: PromptTokenizer) -> list[int]:
    ends = model.generation_config.eos_token_id
    listed = ends if isinstance(ends, list) else [ends]
    return [token for token in {*listed, prompts.end_token} if token is not None]
