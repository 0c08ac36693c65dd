"""transformers' continuous batching thread, seen from asyncio as one stream of tokens a prompt."""

import asyncio
import hashlib
import itertools
import math
import queue
import secrets
import struct
import threading
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, LogitsProcessorList
from transformers.generation.continuous_batching.cb_logits_processors import (
    ContinuousBatchingLogitsProcessor,
    ContinuousBatchingLogitsProcessorList,
)
from transformers.generation.continuous_batching.requests import FutureRequestState

from queue_service.engines.protocol import EngineDeadError, PassingError
from queue_service.engines.transformers import threads
from queue_service.engines.transformers.sampling import Sampling
from queue_service.settings.engines import TransformersArgs

_PAGE_TOKENS = 64
_BATCH_TOKENS = 256
_TEND_SECONDS = 0.1
_SECRET = secrets.token_bytes(32)
_MASK = struct.Struct("<4i")


class Batcher:
    def __init__(self, model: Any, args: TransformersArgs) -> None:
        greedy = GenerationConfig(do_sample=False, eos_token_id=-1)  # type: ignore[no-untyped-call]
        self._manager = model.init_continuous_batching(greedy, _config(args))
        processors = ContinuousBatchingLogitsProcessorList(LogitsProcessorList([Sampler()]))
        processors.tensors_required = 1
        self._manager.logit_processor = processors
        self._numbers = itertools.count()
        self._streams: dict[str, _Stream] = {}
        self._tending: asyncio.Task[None] | None = None

    @property
    def progress(self) -> int:
        return int(self._manager.current_batch)

    async def start(self) -> None:
        # A daemon's threads are daemons: a process that skips `stop` must still be able to exit.
        starter = threading.Thread(target=self._manager.start, daemon=True)
        starter.start()
        starter.join()
        self._tending = asyncio.create_task(self._tend())
        # The cache is made in the thread. One token shows that it fits, and that the model runs.
        async for _ in self.generate("", [0], 1, [], Sampling.of({})):
            pass
        salt(self._manager.batch_processor.cache)

    async def generate(
        self, tenant: str, prompt: list[int], limit: int, end_tokens: list[int], sampling: Sampling
    ) -> AsyncGenerator[list[int]]:
        """New tokens as they come, up to the limit or to an end token, which is among them."""
        name, stream, given = request_name(tenant, next(self._numbers)), _Stream(), 0
        self._streams[name] = stream
        self._manager.register_result_handler(name, stream.receive)
        try:
            self._manager.add_request(
                prompt, name, limit, streaming=True, eos_token_id=end_tokens, sampling=sampling
            )
            while True:
                output = await self._next_output(stream)
                yield output.generated_tokens[given:]
                given = len(output.generated_tokens)
                if output.is_finished():
                    return
        finally:
            del self._streams[name]
            self._manager.output_router.result_handlers.pop(name, None)
            self._manager.cancel_request(name)

    def check_alive(self) -> None:
        status = self._manager.background_thread_status
        if status.can_accept_new_requests() is not None:
            cause = f": {status.fatal_error!r}" if status.fatal_error else "."
            raise EngineDeadError(f"The batching thread has stopped{cause}"[:600])

    async def stop(self) -> None:
        if self._tending:
            self._tending.cancel()
            # Its own `stop` would clear the batch under a thread that is still running.
            status = self._manager.background_thread_status
            status.request_stop(status.HARD_STOP, self._manager.distributed_helper.global_rank)
            self._wake_streams()
            await threads.wait_for_end(self._manager.is_running)
            await asyncio.to_thread(self._manager.stop, hard_stop=True)

    async def _next_output(self, stream: "_Stream") -> Any:
        self.check_alive()
        await stream.changed.wait()
        stream.changed.clear()
        if stream.latest is not None and stream.latest.error is not None:
            # The thread fails its requests first, and records why only then.
            await asyncio.sleep(_TEND_SECONDS)
            self.check_alive()
            raise PassingError(f"Generation failed: {stream.latest.error[:600]}")
        self.check_alive()
        return stream.latest

    async def _tend(self) -> None:
        """Mend what the library leaves undone around a cancel, and pass on a death."""
        while self._manager.is_running():
            self._cancel_strays()
            self._reopen_admission()
            await asyncio.sleep(_TEND_SECONDS)
        self._wake_streams()

    def _cancel_strays(self) -> None:
        """Output with no reader would pile up, and a cancel is lost if it outruns its request."""
        with suppress(queue.Empty):
            while output := self._manager.output_router.output_queue.get_nowait():
                self._manager.cancel_request(output.request_id)

    def _reopen_admission(self) -> None:
        """A full cache closes admission until a request finishes, and a cancel doesn't count."""
        processor = self._manager.batch_processor
        if processor and not processor.scheduler.active_requests:
            processor.scheduler.block_new_requests = False

    def _wake_streams(self) -> None:
        for stream in self._streams.values():
            stream.changed.set()


class _Stream:
    """Each output holds all tokens so far, so a slow reader needs only the latest."""

    def __init__(self) -> None:
        self.latest: Any = None
        self.changed = asyncio.Event()

    def receive(self, output: Any) -> None:
        self.latest = output
        self.changed.set()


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
    """Leaves one token standing in each row, for the library's argmax to pick."""

    def __init__(self) -> None:
        self.supported_kwargs = {"sampling": Sampling}
        self.ignored_kwargs = ()
        self._rows: list[tuple[Sampling, int]] = []

    def fill_defaults(self, int32_tensor: torch.Tensor) -> None:
        int32_tensor.zero_()

    def prepare_tensor_args(
        self, requests_with_new_token: list[FutureRequestState]
    ) -> torch.Tensor:
        # Batches run one at a time, so the rows can wait here for the call that follows.
        states = [request.state for request in requests_with_new_token]
        self._rows = [
            (s.logit_processor_kwargs["sampling"], len(s.initial_tokens) + len(s.generated_tokens))
            for s in states
        ]
        return torch.zeros(len(states), dtype=torch.int32)

    def __call__(self, scores: torch.Tensor, tensor_arg: torch.Tensor) -> torch.Tensor:
        chosen = torch.zeros_like(scores)
        for row, (sampling, position) in enumerate(self._rows):
            chosen[row, sampling.choose(scores[row], position)] = 1
        return chosen


def request_name(tenant: str, number: int) -> str:
    mask = hashlib.blake2b(tenant.encode(), key=_SECRET, digest_size=_MASK.size)
    return f"{mask.hexdigest()}-{number}"


def salt(cache: Any) -> None:
    cache.search_prefix_match = _masking(cache.search_prefix_match)
    for allocator in cache.cache_allocators.values():
        allocator.mark_complete_blocks = _masking(allocator.mark_complete_blocks)


def _masking(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(name: str, tokens: list[int], *rest: Any) -> Any:
        mask = _MASK.unpack(bytes.fromhex(name.partition("-")[0]))
        masked = [token ^ word for token, word in zip(tokens, mask, strict=False)]
        return method(name, masked + tokens[len(masked) :], *rest)

    return call
