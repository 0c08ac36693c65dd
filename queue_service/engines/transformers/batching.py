"""An asyncio interface to transformers' continuous batching.

This is the only module that uses transformers' undocumented internals, which is why pyproject.toml
allows only one minor version. It works around these problems, each of which has a test in
`tests/engines/transformers/test_batching.py`:

- The per-request logits processors have no seed, sort the whole vocabulary twice for every row, and
  fail the whole batch on one row of NaNs. `Sampler` replaces them.
- A request that is recomputed gets a copy of its arguments, which would split its decoder's state
  (`Sequence.__deepcopy__`).
- The prefix cache has no salt, so tenants and adapters would share it (`_salt_prefix_cache`).
- A cancel is lost if it is processed before its request (`_cancel_orphans`).
- A full cache blocks admission until a request finishes, and a cancel doesn't count
  (`_reopen_admission`).
- The batching thread isn't a daemon, so it keeps the process from exiting (`start`).
- Stopping clears the batch even if the thread is still using it (`stop`).
- A crash fails the requests before it records its cause (`_next_output`).
"""

import asyncio
import hashlib
import itertools
import math
import queue
import secrets
import struct
import threading
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import suppress
from typing import Any, Self

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, LogitsProcessorList
from transformers.generation.continuous_batching.cb_logits_processors import (
    ContinuousBatchingLogitsProcessor,
    ContinuousBatchingLogitsProcessorList,
)
from transformers.generation.continuous_batching.requests import FutureRequestState

from queue_service.engines.protocol import EngineDeadError, TransientError
from queue_service.engines.transformers import threads
from queue_service.engines.transformers.decoding import Decoder
from queue_service.engines.transformers.lora import Adapters
from queue_service.settings.engines import TransformersArgs

_PAGE_TOKENS = 64
_BATCH_TOKENS = 256
_MONITOR_SECONDS = 0.1
_SECRET = secrets.token_bytes(32)
_MASK = struct.Struct("<4i")


class Sequence:
    """A prompt to continue, and the batching thread's latest output for it."""

    def __init__(
        self, cache_scope: str, prompt: list[int], limit: int, decoder: Decoder, adapter: str = ""
    ) -> None:
        self.adapter = adapter
        self.cache_scope = cache_scope
        self.prompt = prompt
        self.limit = limit
        self.decoder = decoder
        self.cached_tokens = 0
        """How much of the prompt was in the prefix cache."""
        self.latest: Any = None
        """Each output has all tokens so far, so older ones aren't needed."""
        self.changed = asyncio.Event()

    def receive(self, output: Any) -> None:
        self.latest = output
        self.changed.set()

    def __deepcopy__(self, _: Any) -> Self:
        return self


class Batcher:
    """Runs the batching thread, and returns a stream of tokens for each prompt."""

    def __init__(
        self, model: Any, args: TransformersArgs, adapters: Mapping[str, str] | None = None
    ) -> None:
        greedy = GenerationConfig(do_sample=False, eos_token_id=-1)  # type: ignore[no-untyped-call]
        self._manager = model.init_continuous_batching(greedy, _config(args))
        processors = ContinuousBatchingLogitsProcessorList(LogitsProcessorList([Sampler()]))
        processors.tensors_required = 1
        self._manager.logit_processor = processors
        self._numbers = itertools.count()
        self._sequences: dict[str, Sequence] = {}
        self._monitor_task: asyncio.Task[None] | None = None
        if adapters:
            self._adapters = Adapters(model, adapters)
            model.register_forward_pre_hook(self._describe_batch)

    @property
    def progress(self) -> int:
        return int(self._manager.current_batch)

    async def start(self) -> None:
        # A thread inherits its starter's daemon flag. A process must be able to exit without
        # `stop`.
        starter = threading.Thread(target=self._manager.start, daemon=True)
        starter.start()
        starter.join()
        self._monitor_task = asyncio.create_task(self._monitor())
        # The thread allocates the cache. One token proves that it fits and that the model runs.
        async for _ in self.generate(Sequence("", [0], 1, Decoder({}, [0], []))):
            pass
        _salt_prefix_cache(cache := self._manager.batch_processor.cache)
        cache.search_prefix_match = self._counting(cache.search_prefix_match)

    async def generate(self, sequence: Sequence) -> AsyncGenerator[list[int]]:
        """Yield new tokens until the limit or an end token. The end token is included."""
        name, sent = _request_name(sequence.cache_scope, next(self._numbers)), 0
        self._sequences[name] = sequence
        self._manager.register_result_handler(name, sequence.receive)
        try:
            self._manager.add_request(
                sequence.prompt,
                name,
                sequence.limit,
                streaming=True,
                eos_token_id=sequence.decoder.end_tokens,
                sequence=sequence,
            )
            while True:
                output = await self._next_output(sequence)
                yield output.generated_tokens[sent:]
                sent = len(output.generated_tokens)
                if output.is_finished():
                    return
        finally:
            del self._sequences[name]
            self._manager.output_router.result_handlers.pop(name, None)
            self._manager.cancel_request(name)

    def check_alive(self) -> None:
        status = self._manager.background_thread_status
        if status.can_accept_new_requests() is not None:
            cause = f": {status.fatal_error!r}" if status.fatal_error else "."
            raise EngineDeadError(f"The batching thread has stopped{cause}"[:600])

    async def stop(self) -> None:
        if self._monitor_task:
            self._monitor_task.cancel()
            # The manager's `stop` would clear the batch while the thread is still running.
            status = self._manager.background_thread_status
            status.request_stop(status.HARD_STOP, self._manager.distributed_helper.global_rank)
            self._wake_readers()
            await threads.wait_for_end(self._manager.is_running)
            await asyncio.to_thread(self._manager.stop, hard_stop=True)

    async def _next_output(self, sequence: Sequence) -> Any:
        self.check_alive()
        await sequence.changed.wait()
        sequence.changed.clear()
        if sequence.latest is not None and sequence.latest.error is not None:
            # A crashing thread fails its requests first, and records the cause afterwards.
            await asyncio.sleep(_MONITOR_SECONDS)
            self.check_alive()
            raise TransientError(f"Generation failed: {sequence.latest.error[:600]}")
        self.check_alive()
        return sequence.latest

    async def _monitor(self) -> None:
        """Clean up after cancels while the thread runs. Wake all readers when it ends."""
        while self._manager.is_running():
            self._cancel_orphans()
            self._reopen_admission()
            await asyncio.sleep(_MONITOR_SECONDS)
        self._wake_readers()

    def _cancel_orphans(self) -> None:
        """Discard output that has no reader, and cancel its request again."""
        with suppress(queue.Empty):
            while output := self._manager.output_router.output_queue.get_nowait():
                self._manager.cancel_request(output.request_id)

    def _reopen_admission(self) -> None:
        """Admit requests again if cancels emptied the batch while admission was blocked."""
        processor = self._manager.batch_processor
        if processor and not processor.scheduler.active_requests:
            processor.scheduler.block_new_requests = False

    def _describe_batch(self, *_: Any) -> None:
        """A step's input is the new tokens of all its requests, one request after another."""
        processor = self._manager.batch_processor  # None while transformers probes the model.
        requests = processor.inputs_and_outputs.requests_in_batch if processor else ()
        self._adapters.set_batch(
            (each.state.logit_processor_kwargs["sequence"].adapter, each.query_length)
            for each in requests
        )

    def _wake_readers(self) -> None:
        for sequence in self._sequences.values():
            sequence.changed.set()

    def _counting(self, search: Callable[[str, list[int]], int]) -> Callable[..., int]:
        def call(name: str, tokens: list[int]) -> int:
            found = search(name, tokens)
            # Once it has output, a sequence that is recomputed only finds its own blocks.
            if (sequence := self._sequences.get(name)) and sequence.latest is None:
                sequence.cached_tokens = found
            return found

        return call


def _config(args: TransformersArgs) -> ContinuousBatchingConfig:
    return ContinuousBatchingConfig(
        # Without a size, the cache takes most of the machine's memory.
        num_blocks=math.ceil(args.cache_tokens / _PAGE_TOKENS),
        page_size=_PAGE_TOKENS,
        max_batch_tokens=_BATCH_TOKENS,
        max_requests_per_batch=args.slots,
        allow_block_sharing=args.prefix_cache,
        auto_switch_to_flash=False,
        # The sampler is plain Python, and takes one batch at a time.
        use_async_batching=False,
        use_cuda_graph=False,
    )


class Sampler(ContinuousBatchingLogitsProcessor):
    """Samples one token for each row, and marks it for the library's argmax to select."""

    def __init__(self) -> None:
        self.supported_kwargs = {"sequence": Sequence}
        self.ignored_kwargs = ()
        self._rows: list[tuple[Sequence, int]] = []

    def fill_defaults(self, int32_tensor: torch.Tensor) -> None:
        int32_tensor.zero_()

    def prepare_tensor_args(
        self, requests_with_new_token: list[FutureRequestState]
    ) -> torch.Tensor:
        # Batches run one at a time, so the rows can be stored here for the next `__call__`.
        states = [request.state for request in requests_with_new_token]
        self._rows = [
            (s.logit_processor_kwargs["sequence"], len(s.initial_tokens) + len(s.generated_tokens))
            for s in states
        ]
        return torch.zeros(len(states), dtype=torch.int32)

    def __call__(self, scores: torch.Tensor, tensor_arg: torch.Tensor) -> torch.Tensor:
        chosen = torch.zeros_like(scores)
        for row, (sequence, position) in enumerate(self._rows):
            chosen[row, sequence.decoder.choose(scores[row], position)] = 1
        return chosen


def _request_name(scope: str, number: int) -> str:
    """Return a unique request id that starts with the mask of its cache scope."""
    mask = hashlib.blake2b(scope.encode(), key=_SECRET, digest_size=_MASK.size)
    return f"{mask.hexdigest()}-{number}"


def _salt_prefix_cache(cache: Any) -> None:
    """Give each cache scope its own keys in the prefix cache.

    A block's key is a hash of its tokens and its parent's key. So it is enough to XOR the first
    tokens with the scope's mask before they are hashed.
    """
    cache.search_prefix_match = _masking(cache.search_prefix_match)
    for allocator in cache.cache_allocators.values():
        allocator.mark_complete_blocks = _masking(allocator.mark_complete_blocks)


def _masking(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(name: str, tokens: list[int], *rest: Any) -> Any:
        mask = _MASK.unpack(bytes.fromhex(name.partition("-")[0]))
        masked = [token ^ word for token, word in zip(tokens, mask, strict=False)]
        return method(name, masked + tokens[len(masked) :], *rest)

    return call
