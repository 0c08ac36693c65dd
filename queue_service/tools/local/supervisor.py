"""Keep parts running, and stop them in order."""

import asyncio
import time
from collections.abc import Callable, Sequence

from queue_service.tools.local import StackError, say
from queue_service.tools.local.children import POLL_SECONDS, until
from queue_service.tools.local.component import Part

STEADY_SECONDS = 10
LONGEST_PAUSE_SECONDS = 10


async def keep(part: Part, on_back: Callable[[], None], tied_to: Part | None = None) -> None:
    """Restart a started part whenever it dies, or the part that it is tied to does."""
    pause = 0.0
    while True:
        since = time.monotonic()
        await _death_of(part, tied_to)
        # No pause at first, and growing ones for a part that keeps dying.
        pause = 0 if time.monotonic() - since > STEADY_SECONDS else pause
        while not part.is_up:
            await asyncio.to_thread(part.kill)
            await asyncio.sleep(pause)
            pause = min(2 * pause + 0.25, LONGEST_PAUSE_SECONDS)
            await _try_to_start(part, tied_to)
        say(f"{part.title} is back")
        on_back()


def stop(parts: Sequence[Part], hurried: Callable[[], bool] = lambda: False) -> None:
    """Ask parts to stop, side by side, and kill what is left when their time is up."""
    # One that is still starting has nothing to save, and may not be listening for signals yet.
    asked = [part for part in parts if part.is_up]
    for part in asked:
        part.ask_to_stop()
    start = time.monotonic()
    for part in asked:
        while part.is_running and time.monotonic() < start + part.stop_seconds and not hurried():
            time.sleep(POLL_SECONDS / 2)
    for part in parts:
        part.kill()


async def _death_of(part: Part, tied_to: Part | None) -> None:
    anchor = tied_to.child if tied_to else None
    await until(lambda: not part.is_running or (anchor is not None and anchor.poll() is not None))
    part.is_up = False
    say(f"{part.title} stopped; starting it again. Its log is {part.folder.log(part.name)}")


async def _try_to_start(part: Part, tied_to: Part | None) -> None:
    await until(lambda: tied_to is None or (tied_to.is_up and tied_to.is_running))
    try:
        await part.start()
    except (StackError, OSError) as error:
        say(f"{error}\nTrying again.")
