"""Tell an engine that is dead or hung from one that is only slow."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Any, Protocol

from queue_service.consumers.periodic import POLL_SECONDS
from queue_service.engines.protocol import (
    Attempt,
    BadRequestError,
    Engine,
    EngineDeadError,
    EngineError,
    Load,
)
from queue_service.protocol.bodies import CHAT, COMPLETIONS, EMBEDDINGS, RERANK
from queue_service.settings.sources import DEFAULT_TENANT

_TEST_BODIES: dict[str, dict[str, Any]] = {
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 4},
    EMBEDDINGS: {"input": "Hi"},
    RERANK: {"query": "Hi", "documents": ["Hi"]},
}
_TICKS_PER_STALL = 10
_QUICK_POLL_SECONDS = 0.1
_REST_PER_POLL = 4
"""Between quick polls, an engine gets this many times as long as the last one took."""


class LoadObserver(Protocol):
    """A consumer of the watchdog's load readings, so that the engine is polled only once."""

    def wants_reading(self) -> bool: ...
    def read(self, load: Load) -> None: ...


class Watchdog:
    """Detects a dead or hung engine. One watchdog serves all of a replica's engines in turn."""

    def __init__(self, model: str, stall_seconds: float) -> None:
        self._model = model
        self._stall = stall_seconds
        self._tick = stall_seconds / _TICKS_PER_STALL
        self._urls = deque(_TEST_BODIES)
        self._is_fed = False

    def feed(self) -> None:
        """Note that the engine has made progress."""
        self._is_fed = True

    async def watch(
        self, engine: Engine, timeout: Callable[[], float | None], observer: LoadObserver
    ) -> None:
        """Raise `EngineDeadError` when the engine dies, or makes no progress for too long.

        `timeout` returns the allowed seconds without progress, or None while no request is running.
        Time is counted in ticks, so that a pause of this process is not blamed on the engine.
        """
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._poll(engine, observer))
            silent = 0
            while True:
                await asyncio.sleep(self._tick)
                was_fed, self._is_fed, limit = self._is_fed, False, timeout()
                silent = 0 if was_fed or limit is None else silent + 1
                if limit is not None and silent >= round(limit / self._tick):
                    raise EngineDeadError(
                        f"The engine made no token for {limit:g} s. "
                        "If it is only slow, raise the setting workers.stall."
                    )
                if silent == _TICKS_PER_STALL // 2:
                    # A healthy server may be silent on one answer and still answer a test prompt.
                    tasks.create_task(self.is_healthy(engine))

    async def probe(self, engine: Engine) -> None:
        """Raise `EngineDeadError` unless the engine answers a test prompt on some route.

        If only the suspect's route counted, one request on a broken route could stop the whole
        replica.
        """
        failure = None
        for url in list(self._urls):
            try:
                await self._ask(engine, url)
            except BadRequestError:
                continue
            except Exception as error:
                failure = failure or error
                if isinstance(error, EngineDeadError):
                    self._urls.rotate(-self._urls.index(url) - 1)
                    break
            else:
                self._urls.rotate(-self._urls.index(url))
                return
        if failure:
            raise EngineDeadError(f"The engine fails a test prompt: {explain(failure)}")

    async def is_healthy(self, engine: Engine) -> bool:
        with suppress(EngineDeadError):
            await self.probe(engine)
            return True
        return False

    async def _ask(self, engine: Engine, url: str) -> None:
        body = _TEST_BODIES[url] | {"model": self._model}
        attempt = Attempt(f"test-{secrets.token_hex(8)}", DEFAULT_TENANT, url, body)
        try:
            async with asyncio.timeout(self._stall), aclosing(engine.run(attempt)) as events:
                async for _ in events:
                    self.feed()
        except TimeoutError:
            raise EngineDeadError(f"No answer within {self._stall:g} s.") from None

    async def _poll(self, engine: Engine, observer: LoadObserver) -> None:
        """Poll the load, which reveals an idle engine's death and progress without tokens."""
        progress, took = None, 0.0
        while True:
            await self._rest(observer, _REST_PER_POLL * took)
            asked_at = time.monotonic()
            load = await engine.load()
            took = time.monotonic() - asked_at
            observer.read(load)
            if load.progress not in (None, progress):
                progress = load.progress
                self.feed()

    async def _rest(self, observer: LoadObserver, least: float) -> None:
        usual, rested = min(POLL_SECONDS, self._tick), 0.0
        while rested < usual and not (rested > least and observer.wants_reading()):
            await asyncio.sleep(nap := min(_QUICK_POLL_SECONDS, usual - rested))
            rested += nap


def explain(error: Exception) -> str:
    return str(error) if isinstance(error, EngineError) else f"{type(error).__name__}: {error}"
