"""Long work on an event loop, done in turns so that the loop's other tasks go on."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from typing import TypeVar


async def wait_for(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


T = TypeVar("T")

TURN_SECONDS = 0.02
_LONG_TURN_SECONDS = 0.05


async def in_turns(items: Iterable[T]) -> AsyncIterator[T]:
    """The items, with a break whenever the work on them has had the loop for a turn."""
    until, used = time.monotonic() + TURN_SECONDS, time.thread_time()
    for item in items:
        if time.monotonic() >= until:
            # Not 0: another call needs several rounds of the loop, and would wait a turn for each.
            # For the same reason, one item that took far more than a turn is paid back.
            await asyncio.sleep(max(0.001, time.thread_time() - used - _LONG_TURN_SECONDS))
            until, used = time.monotonic() + TURN_SECONDS, time.thread_time()
        yield item
