"""The engine for a machine with no accelerator: Hugging Face transformers, in this process."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Protocol

from queue_service.base.threads import in_daemon_thread
from queue_service.engines import downloads, weights
from queue_service.engines.protocol import Answer, Attempt, Delta, EngineDeadError, Load, Restart
from queue_service.settings.engines import TransformersArgs
from queue_service.settings.models import ModelSettings
from queue_service.settings.prompt_format import PromptFormat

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
    def __init__(self, model: ModelSettings, args: TransformersArgs) -> None:
        self.slots = args.slots
        self.revision = model.revision
        self._model = model
        self._args = args
        self._runner: Runner | None = None
        self._free_slots = asyncio.Semaphore(args.slots)
        self._running = self._attempts = 0

    async def start(self) -> None:
        try:
            found = await self._provide_weights()
            self.revision = found.revision(self._model)
            load = partial(_load, Path(found.folder), self._args, self._model.prompt_format)
            self._runner = await in_daemon_thread(load)
            await self._runner.start()
        except (weights.WeightsError, EngineDeadError) as error:
            raise EngineDeadError(str(error)) from error
        except Exception as error:  # Broken weights raise errors of every kind.
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"
            raise EngineDeadError(f"Can't load {self._model.weights!r}: {cause}") from error

    async def run(self, attempt: Attempt) -> AsyncGenerator[Restart | Delta | Answer]:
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
        if runner:
            await runner.stop()

    async def _provide_weights(self) -> weights.Weights:
        try:
            async with asyncio.timeout(_DOWNLOAD_SECONDS):
                found = await downloads.provide(weights.wanted_by(self._model))
        except TimeoutError:
            raise EngineDeadError("The weights were not downloaded after an hour.") from None
        weights.require_format(self._model, found)
        return found

    def _alive(self) -> Runner:
        if self._runner is None:
            raise EngineDeadError("The engine is not running.")
        self._runner.check_alive()
        return self._runner


def _load(folder: Path, args: TransformersArgs, form: PromptFormat | None) -> Runner:
    try:
        from queue_service.engines.transformers.embedder import Embedder
        from queue_service.engines.transformers.generator import Generator
    except ModuleNotFoundError as error:
        advice = "Run `pip install 'queue-service[transformers]'`."
        raise EngineDeadError(f"The module {error.name} is not installed. {advice}") from None
    if (folder / "modules.json").exists():
        return Embedder(folder, args)
    return Generator(folder, args, form)
