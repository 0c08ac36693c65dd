"""The engine for a machine with no accelerator: Hugging Face transformers, in this process."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from contextlib import aclosing
from pathlib import Path
from typing import Protocol, TypeVar

from queue_service.engines import weights
from queue_service.engines.protocol import Answer, Attempt, Delta, EngineDeadError, Load, Restart
from queue_service.settings.engines import TransformersArgs
from queue_service.settings.models import ModelSettings

T = TypeVar("T")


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
            folder = await _in_daemon_thread(lambda: weights.download(self._model))
            self.revision = weights.revision_of(self._model, folder)
            self._runner = await _in_daemon_thread(lambda: _load(folder, self._args))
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

    def _alive(self) -> Runner:
        if self._runner is None:
            raise EngineDeadError("The engine is not running.")
        self._runner.check_alive()
        return self._runner


def _load(folder: Path, args: TransformersArgs) -> Runner:
    try:
        from queue_service.engines.transformers.embedder import Embedder
        from queue_service.engines.transformers.generator import Generator
    except ModuleNotFoundError as error:
        advice = "Run `pip install 'queue-service[transformers]'`."
        raise EngineDeadError(f"The module {error.name} is not installed. {advice}") from None
    return (Embedder if (folder / "modules.json").exists() else Generator)(folder, args)


async def _in_daemon_thread(work: Callable[[], T]) -> T:
    """A download can't be interrupted, and in `asyncio.to_thread` it would hold up the exit."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def settle() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=settle, daemon=True).start()
    return await asyncio.wrap_future(outcome)
