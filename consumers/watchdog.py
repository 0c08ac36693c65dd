"""Tell an engine that is dead or hung from one that is only slow."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Any

from queue_service.bodies import CHAT, COMPLETIONS, EMBEDDINGS
from queue_service.consumers.pacing import POLL_SECONDS
from queue_service.engines.protocol import (
    Attempt,
    BadRequestError,
    Engine,
    EngineDeadError,
    EngineError,
)
from queue_service.settings.service import DEFAULT_TENANT

_TEST_BODIES: dict[str, dict[str, Any]] = {
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 4},
    EMBEDDINGS: {"input": "Hi"},
}
_TICKS_A_STALL = 10


class Watchdog:
    def __init__(self, engine: Engine, model: str, stall_seconds: float) -> None:
        self._engine = engine
        self._model = model
        self._stall = stall_seconds
        self._is_fed = False

    def feed(self) -> None:
        """Note that the engine has made something."""
        self._is_fed = True

    async def run(self, waited_on: Callable[[], str | None]) -> None:
        """Raise `EngineDeadError` when the engine dies, or makes nothing for too long.

        `waited_on` gives the url of any attempt that is under way.
        """
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._poll())
            while True:
                url = await self._await_silence(waited_on)
                # A server may rightly be silent on an answer, and still answer another.
                probe = tasks.create_task(self.is_healthy(url))
                if await self._stays_silent(waited_on):
                    raise EngineDeadError(
                        f"The engine made no token for {self._stall:g} s (workers.stall)."
                    )
                probe.cancel()

    async def examine(self, url: str) -> None:
        """Run a harmless prompt, and raise `EngineDeadError` unless the engine copes."""
        body = _TEST_BODIES[url] | {"model": self._model}
        attempt = Attempt(f"test-{secrets.token_hex(8)}", DEFAULT_TENANT, url, body)
        try:
            async with asyncio.timeout(self._stall), aclosing(self._engine.run(attempt)) as events:
                async for _ in events:
                    self.feed()
        except BadRequestError:
            return
        except TimeoutError:
            raise EngineDeadError(f"The engine left a test prompt for {self._stall:g} s.") from None
        except Exception as error:
            raise EngineDeadError(f"The engine fails a test prompt: {explain(error)}") from None

    async def is_healthy(self, url: str) -> bool:
        with suppress(EngineDeadError):
            await self.examine(url)
            return True
        return False

    async def _poll(self) -> None:
        """An idle engine's death shows here, and so does work that yields no token yet."""
        progress = None
        while True:
            await asyncio.sleep(min(POLL_SECONDS, self._stall / _TICKS_A_STALL))
            if (latest := (await self._engine.load()).progress) not in (None, progress):
                progress = latest
                self.feed()

    async def _await_silence(self, waited_on: Callable[[], str | None]) -> str:
        while True:
            if url := await self._stays_silent(waited_on):
                return url

    async def _stays_silent(self, waited_on: Callable[[], str | None]) -> str | None:
        """For half a stall. It counts ticks, so a pause of this process is not the engine's."""
        url = None
        for _ in range(_TICKS_A_STALL // 2):
            await asyncio.sleep(self._stall / _TICKS_A_STALL)
            was_fed, self._is_fed = self._is_fed, False
            if was_fed or not (url := waited_on()):
                return None
        return url


def explain(error: Exception) -> str:
    return str(error) if isinstance(error, EngineError) else f"{type(error).__name__}: {error}"
