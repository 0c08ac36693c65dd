"""For asyncio: timed waits, periodic work, and long loops that don't block other tasks."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import suppress
from typing import NoReturn, TypeVar

T = TypeVar("T")

TURN_SECONDS = 0.02
_LONG_TURN_SECONDS = 0.05


async def wait_for(event: asyncio.Event, seconds: float) -> None:
    """Wait until the event is set or `seconds` pass. A timeout is not an error."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


async def every(
    seconds: float,
    work: Callable[[], Awaitable[object]],
    *,
    ignore: tuple[type[Exception], ...] = (),
) -> NoReturn:
    """Sleep `seconds` and run `work`, until cancelled. An error in `ignore` ends only that run."""
    while True:
        await asyncio.sleep(seconds)
        with suppress(*ignore):
            await work()


async def cooperative(items: Iterable[T]) -> AsyncIterator[T]:
    """Iterate over `items`, yielding to the event loop after every `TURN_SECONDS` of work."""
    until, used = time.monotonic() + TURN_SECONDS, time.thread_time()
    for item in items:
        if time.monotonic() >= until:
            # Not sleep(0): another call needs several loop iterations, and would wait a whole turn
            # for each. For the same reason, sleep longer after an item that took far more than a
            # turn.
            await asyncio.sleep(max(0.001, time.thread_time() - used - _LONG_TURN_SECONDS))
            until, used = time.monotonic() + TURN_SECONDS, time.thread_time()
        yield item
