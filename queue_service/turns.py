"""Long work on an event loop, done in turns so that the loop's other tasks go on."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

T = TypeVar("T")

TURN_SECONDS = 0.02


async def in_turns(items: Iterable[T]) -> AsyncIterator[T]:
    """The items, with a break whenever the work on them has had the loop for a turn."""
    until = time.monotonic() + TURN_SECONDS
    for item in items:
        if time.monotonic() >= until:
            # Not 0: another call needs several rounds of the loop, and would wait a turn for each.
            await asyncio.sleep(0.001)
            until = time.monotonic() + TURN_SECONDS
        yield item
