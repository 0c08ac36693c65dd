"""Let the dispatcher take an attempt out of the engine and put it back, without ending it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")


class Permit:
    """One attempt's permission to be in the engine."""

    def __init__(self) -> None:
        self._is_granted = asyncio.Event()
        self._scope: asyncio.Timeout | None = None

    def grant(self) -> None:
        self._is_granted.set()

    def revoke(self) -> None:
        self._is_granted.clear()
        if self._scope and not self._scope.expired():
            self._scope.reschedule(0)

    async def run(self, step: Callable[[], Awaitable[T]]) -> T:
        """Run `step` once granted. If the permit is revoked, cancel it, and later run it again."""
        while True:
            while not self._is_granted.is_set():
                await self._is_granted.wait()
            self._scope = scope = asyncio.timeout(None)
            try:
                async with scope:
                    return await step()
            except TimeoutError:
                if not scope.expired():
                    raise
            finally:
                self._scope = None
