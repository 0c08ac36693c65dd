"""Generate chat and completion responses with a causal language model."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from llguidance import LLTokenizer
from transformers import AutoModelForCausalLM

from queue_service.engines import parameters, responses
from queue_service.engines.parameters import Body
from queue_service.engines.protocol import (
    Answer,
    Attempt,
    Checkpoint,
    Delta,
    Restart,
)
from queue_service.engines.responses import Choice
from queue_service.engines.resuming import is_resumable
from queue_service.engines.transformers import grammars, logprobs, tool_calls
from queue_service.engines.transformers.batching import Batcher, Sequence
from queue_service.engines.transformers.decoding import Decoder
from queue_service.engines.transformers.detokenizer import Detokenizer
from queue_service.engines.transformers.loading import load_model
from queue_service.engines.transformers.output import Output
from queue_service.engines.transformers.prompts import PromptTokenizer
from queue_service.engines.transformers.validation import check_parameters
from queue_service.protocol.bodies import CHAT
from queue_service.settings.engines import TransformersArgs
from queue_service.settings.prompt_format import PromptFormat


class Generator:
    """Runs a text model: tokenizes prompts, batches them, and decodes the output."""

    def __init__(
        self,
        folder: Path,
        args: TransformersArgs,
        prompt_format: PromptFormat | None,
        adapters: Mapping[str, str],
        *,
        has_gpu: bool,
    ) -> None:
        model = load_model(AutoModelForCausalLM, folder, args, has_gpu=has_gpu)
        self._vocabulary = range(model.get_input_embeddings().num_embeddings)
        self._prompts = PromptTokenizer(folder, len(self._vocabulary), prompt_format)
        self._end_tokens = _end_tokens(model, self._prompts)
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self._context = min(positions or args.cache_tokens, args.cache_tokens)
        self._batcher = Batcher(model, args, adapters)

    @property
    def progress(self) -> int:
        return self._batcher.progress

    async def start(self) -> None:
        await self._batcher.start()

    async def run(self, attempt: Attempt) -> AsyncGenerator[Restart | Delta | Answer]:
        prompts = await asyncio.to_thread(self._prepare, attempt)
        resumed = None
        if checkpoint := attempt.checkpoint:
            resumed = await asyncio.to_thread(self._replay, attempt, checkpoint, *prompts[0])
            yield Delta(resumed.text[len(checkpoint.text) :]) if resumed else Restart()
        choices: list[Choice] = []
        prompt_tokens = cached_tokens = 0
        # Prompts run sequentially, because an attempt holds only one slot.
        for prompt, limit in prompts:
            prompt_tokens += len(prompt)
            output = resumed or self._new_output(attempt, prompt, limit)
            sequence = await asyncio.to_thread(self._new_sequence, attempt, prompt, output)
            echo = self._echo(attempt.body, prompt)
            if echo and not choices:
                yield Delta(echo)
            async with aclosing(self._complete(sequence, output)) as deltas:
                async for delta in deltas:
                    shown = Delta("") if choices else delta
                    yield replace(
                        shown, new_tokens=len(delta.token_ids or ()), prompt_tokens=prompt_tokens
                    )
            cached_tokens += min(sequence.cached_tokens, len(prompt))
            listed = await asyncio.to_thread(self._logprobs, attempt, sequence, output)
            choices.append(output.choice()._replace(text=echo + output.text, logprobs=listed))
        yield responses.generation(attempt, choices, prompt_tokens, cached_tokens)

    def check_alive(self) -> None:
        self._batcher.check_alive()

    async def stop(self) -> None:
        await self._batcher.stop()

    def _prepare(self, attempt: Attempt) -> list[tuple[list[int], int]]:
        """Return each prompt's token ids and its output limit."""
        body, context = attempt.body, self._context
        check_parameters(body)
        self._prompts.check_known(map(int, body.get("logit_bias") or ()))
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
    ) -> Output | None:
        """Rebuild the output's state at the checkpoint, or return None if that is invalid."""
        tokens = checkpoint.token_ids
        is_known = all(token in self._vocabulary for token in tokens)
        if not (is_known and is_resumable(attempt.url, attempt.body)):
            return None
        output = self._new_output(attempt, prompt, limit)
        fits = output.add(tokens).token_ids == tokens and output.text.startswith(checkpoint.text)
        return output if fits else None

    async def _complete(self, sequence: Sequence, output: Output) -> AsyncGenerator[Delta]:
        if not output.remaining:
            return
        async with aclosing(self._batcher.generate(sequence)) as stream:
            async for tokens in stream:
                if failure := sequence.decoder.failure:
                    raise grammars.unusable(failure)
                yield output.add(tokens)
                if not output.remaining:
                    break

    def _new_output(self, attempt: Attempt, prompt: list[int], limit: int) -> Output:
        body: Body = attempt.body
        calls = None
        if tool_calls.offered(body):
            calls = tool_calls.CallReader(after_text=grammars.may_start_with_text(body))
        # A grammar allows no special tokens but those that it names.
        is_constrained = grammars.is_constrained(body)
        skip_special = body.get("skip_special_tokens") is not False and not is_constrained
        decode = partial(self._prompts.decode, skip_special=skip_special)
        # A completion continues its prompt, so its leading space must be kept.
        lead = prompt if attempt.url != CHAT or body.get("continue_final_message") else []
        ends = [] if body.get("ignore_eos") and not is_constrained else self._end_tokens
        stops = [token for token in body.get("stop_token_ids") or () if token in self._vocabulary]
        detokenizer = Detokenizer(decode, parameters.stop_strings(body), lead)
        return Output(detokenizer, [*ends, *stops], limit, calls)

    def _new_sequence(self, attempt: Attempt, prompt: list[int], output: Output) -> Sequence:
        body, matcher = attempt.body, None
        top_logprobs = logprobs.top_count(attempt.url, body)
        if grammars.is_constrained(body):
            matcher = grammars.new_matcher(body, self._token_table())
        elif top_logprobs is not None:
            self._token_table()  # Fails before anything is generated.
        decoder = Decoder(body, prompt, output.end_tokens, matcher, top_logprobs)
        tokens = prompt + output.tokens
        return Sequence(attempt.cache_scope, tokens, output.remaining, decoder, attempt.adapter)

    def _logprobs(self, attempt: Attempt, sequence: Sequence, output: Output) -> Body | None:
        if logprobs.top_count(attempt.url, attempt.body) is None:
            return None
        table, steps = self._token_table(), sequence.decoder.steps[: len(output.tokens)]
        return logprobs.listed(attempt.url, steps, lambda token: table.decode_bytes([token]))

    def _token_table(self) -> LLTokenizer:
        return self._prompts.token_table(self._end_tokens)


def _end_tokens(model: Any, prompts: PromptTokenizer) -> list[int]:
    ends = model.generation_config.eos_token_id
    listed = ends if isinstance(ends, list) else [ends]
    return [token for token in {*listed, prompts.end_token} if token is not None]
