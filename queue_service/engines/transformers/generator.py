"""Chat and completions on a causal language model."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM

from queue_service.bodies import CHAT, EMBEDDINGS
from queue_service.engines import parameters, responses
from queue_service.engines.parameters import Body
from queue_service.engines.protocol import Answer, Attempt, BadRequestError, Delta
from queue_service.engines.responses import Choice
from queue_service.engines.transformers.batching import Batcher
from queue_service.engines.transformers.detokenizer import Detokenizer
from queue_service.engines.transformers.loading import load_model
from queue_service.engines.transformers.prompts import Prompts
from queue_service.engines.transformers.sampling import Sampling
from queue_service.engines.transformers.support import check_parameters
from queue_service.settings.engines import TransformersArgs


class Generator:
    def __init__(self, folder: Path, args: TransformersArgs) -> None:
        model = load_model(AutoModelForCausalLM, folder, args)
        self._prompts = Prompts(folder, model.get_input_embeddings().num_embeddings)
        self._end_tokens = _end_tokens(model, self._prompts)
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self._context = min(positions or args.cache_tokens, args.cache_tokens)
        self._batcher = Batcher(model, args)

    async def start(self) -> None:
        self._batcher.start()
        # The cache is made in the thread. One token shows that it fits, and that the model runs.
        async for _ in self._batcher.generate([0], 1, [], Sampling.of({})):
            pass

    async def run(self, attempt: Attempt) -> AsyncGenerator[Delta | Answer]:
        if attempt.url == EMBEDDINGS:
            message = "This model generates text, and makes no embeddings."
            raise BadRequestError("unsupported_endpoint", message)
        prompts = await asyncio.to_thread(self._prepare, attempt)
        choices: list[Choice] = []
        # One after the other, since an attempt holds one slot.
        for prompt, limit in prompts:
            async with aclosing(self._complete(attempt, prompt, limit)) as events:
                async for event in events:
                    if isinstance(event, Choice):
                        choices.append(event)
                    elif not choices:
                        yield event
        yield responses.generation(attempt, choices, sum(len(prompt) for prompt, _ in prompts))

    def check_alive(self) -> None:
        self._batcher.check_alive()

    async def stop(self) -> None:
        await self._batcher.stop()

    def _prepare(self, attempt: Attempt) -> list[tuple[list[int], int]]:
        """Each prompt's tokens, and how many may follow."""
        body, context = attempt.body, self._context
        check_parameters(body)
        if attempt.url == CHAT:
            prompts = [self._prompts.encode_chat(body, context)]
        else:
            prompts = [self._prompts.encode(p, context) for p in parameters.prompts(body)]
        return [(prompt, parameters.output_limit(body, len(prompt), context)) for prompt in prompts]

    async def _complete(
        self, attempt: Attempt, prompt: list[int], limit: int
    ) -> AsyncGenerator[Delta | Choice]:
        output = self._new_output(attempt, prompt)
        stream = self._batcher.generate(prompt, limit, output.end_tokens, Sampling.of(attempt.body))
        async with aclosing(stream):
            async for tokens in stream:
                yield output.add(tokens)
                if output.stopped:
                    break
        if (rest := output.flush()).text:
            yield rest
        yield output.choice()

    def _new_output(self, attempt: Attempt, prompt: list[int]) -> "_Output":
        body: Body = attempt.body
        skip_special = body.get("skip_special_tokens") is not False
        decode = partial(self._prompts.decode, skip_special=skip_special)
        # A completion goes on from its prompt, so a leading space belongs to it.
        lead = prompt if attempt.url != CHAT or body.get("continue_final_message") else []
        ends = [] if body.get("ignore_eos") else self._end_tokens
        detokenizer = Detokenizer(decode, parameters.stop_strings(body), lead)
        return _Output(detokenizer, [*ends, *(body.get("stop_token_ids") or ())])


class _Output:
    """One choice as it grows. Tokens made after a stop string are neither shown nor counted."""

    def __init__(self, detokenizer: Detokenizer, end_tokens: list[int]) -> None:
        self.end_tokens = end_tokens
        self._detokenizer = detokenizer
        self._texts: list[str] = []
        self._tokens = 0
        self._ended = False

    @property
    def stopped(self) -> bool:
        return self._ended or self._detokenizer.stopped

    def add(self, tokens: list[int]) -> Delta:
        text, taken = "", []
        for token in tokens:
            taken.append(token)
            self._ended = token in self.end_tokens
            text += "" if self._ended else self._detokenizer.add(token)
            if self.stopped:
                break
        self._tokens += len(taken)
        self._texts.append(text)
        return Delta(text, tuple(taken))

    def flush(self) -> Delta:
        self._texts.append(self._detokenizer.flush())
        return Delta(self._texts[-1])

    def choice(self) -> Choice:
        return Choice("".join(self._texts), "stop" if self.stopped else "length", self._tokens)


def _end_tokens(model: Any, prompts: Prompts) -> list[int]:
    ends = model.generation_config.eos_token_id
    listed = ends if isinstance(ends, list) else [ends]
    return [token for token in {*listed, prompts.end_token} if token is not None]
