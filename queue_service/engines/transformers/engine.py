"""Hugging Face transformers in this process, on the CPU or on one GPU."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path
from typing import Protocol

from queue_service.acceptance import endpoints
from queue_service.base.threads import in_daemon_thread, start_daemon
from queue_service.engines import downloads, weights
from queue_service.engines.protocol import (
    Answer,
    Attempt,
    BadRequestError,
    Delta,
    EngineDeadError,
    Load,
    Restart,
)
from queue_service.engines.transformers import threads
from queue_service.settings.engines import TransformersArgs
from queue_service.settings.models import ModelSettings

_DOWNLOAD_SECONDS = 3600


class Runner(Protocol):
    """A loaded model of one kind. It has no thread or task until it is started."""

    @property
    def progress(self) -> int: ...
    async def start(self) -> None: ...
    def run(self, attempt: Attempt) -> AsyncGenerator[Restart | Delta | Answer]: ...
    def check_alive(self) -> None: ...
    async def stop(self) -> None: ...


class TransformersEngine:
    """Loads the weights, and runs attempts on the runner for their kind of model."""

    def __init__(self, model: ModelSettings, args: TransformersArgs) -> None:
        self.slots = args.slots
        self.revision = model.revision
        self._model = model
        self._args = args
        self._runner: Runner | None = None
        self._kind: endpoints.Kind | None = None
        self._free_slots = asyncio.Semaphore(args.slots)
        self._running = self._attempts = 0
        self._has_begun_loading = False

    async def start(self) -> None:
        try:
            found = await self._provide_weights()
            self.revision = found.revision(self._model)
            folder = Path(found.folder)
            self._kind = await in_daemon_thread(partial(endpoints.kind_in, folder))
            self._has_begun_loading = True
            if self._model.accelerator:
                await _free_gpu()  # An error may have held an earlier engine's model past its stop.
            self._runner = await in_daemon_thread(partial(self._load, self._kind, folder))
            await self._runner.start()
            return
        except Exception as error:
            message = self._explain(error)
        # Not chained, because the cause's traceback would keep the weights in memory.
        raise EngineDeadError(message)

    async def run(self, attempt: Attempt) -> AsyncGenerator[Restart | Delta | Answer]:
        if message := endpoints.refusal(self._kind, attempt.url, self._model.name):
            raise BadRequestError(endpoints.UNSUPPORTED_ENDPOINT, message)
        self._attempts += 1
        try:
            async with self._free_slots, aclosing(self._alive().run(attempt)) as events:
                self._running += 1
                try:
                    async for event in events:
                        yield event
                finally:
                    self._running -= 1
        finally:
            self._attempts -= 1

    async def load(self) -> Load:
        progress = self._alive().progress
        return Load(self._running, self._attempts - self._running, progress=progress)

    async def stop(self) -> None:
        runner, self._runner = self._runner, None
        try:
            if runner:
                await runner.stop()
        finally:
            del runner
            if self._model.accelerator and self._has_begun_loading:
                await _free_gpu()

    def _load(self, kind: endpoints.Kind, folder: Path) -> Runner:
        try:
            return _create_runner(kind, folder, self._args, self._model)
        except Exception as error:
            message = self._explain(error)
        # Not chained either: this thread may still hold its error when `stop` frees the GPU.
        raise EngineDeadError(message)

    def _explain(self, error: Exception) -> str:
        if isinstance(error, weights.WeightsError | EngineDeadError):
            return str(error)
        # Broken weights raise errors of every kind.
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"
        return f"Can't load {self._model.weights!r}: {cause}"

    async def _provide_weights(self) -> weights.Weights:
        try:
            async with asyncio.timeout(_DOWNLOAD_SECONDS):
                found = await downloads.provide(weights.spec_for(self._model))
        except TimeoutError:
            raise EngineDeadError("The weights were not downloaded after an hour.") from None
        weights.require_format(self._model, found)
        return found

    def _alive(self) -> Runner:
        if self._runner is None:
            raise EngineDeadError("The engine is not running.")
        self._runner.check_alive()
        return self._runner


def _create_runner(
    kind: endpoints.Kind, folder: Path, args: TransformersArgs, model: ModelSettings
) -> Runner:
    try:
        from queue_service.engines.transformers.cross_encoder import CrossEncoder
        from queue_service.engines.transformers.embedder import Embedder
        from queue_service.engines.transformers.generator import Generator
    except ModuleNotFoundError as error:
        advice = "Run `pip install 'queue-service[transformers]'`."
        raise EngineDeadError(f"The module {error.name} is not installed. {advice}") from None
    has_gpu = model.accelerator is not None
    if model.adapters and kind != "generator":
        raise EngineDeadError("The transformers engine has adapters only for models that generate.")
    if kind == "cross-encoder":
        return CrossEncoder(folder, args, has_gpu=has_gpu)
    if kind == "embedder":
        return Embedder(folder, args, has_gpu=has_gpu)
    return Generator(folder, args, model.prompt_format, model.adapters, has_gpu=has_gpu)


async def _free_gpu() -> None:
    def free() -> None:
        with suppress(ModuleNotFoundError):  # `start` has reported that.
            from queue_service.engines.transformers.loading import free_gpu

            free_gpu()

    # A GPU that hangs would hold this up for ever.
    await threads.wait_for_end((freeing := start_daemon(free)).running)
    freeing.result()
