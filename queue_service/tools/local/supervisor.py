"""The stack's long-running processes: start them, restart them if they die, and stop them."""

import asyncio
import time
from collections.abc import Callable, Sequence

from queue_service.tools.local import StackError, say
from queue_service.tools.local.children import POLL_SECONDS, until
from queue_service.tools.local.component import Part

STEADY_SECONDS = 10
LONGEST_PAUSE_SECONDS = 10


async def keep(
    component: Part, on_restart: Callable[[], None], tied_to: Part | None = None
) -> None:
    """Restart a started component whenever it dies, or the one that it is tied to does."""
    pause = 0.0
    while True:
        since = time.monotonic()
        await _wait_for_exit(component, tied_to)
        # Restart at once, then back off if the component keeps dying.
        pause = 0 if time.monotonic() - since > STEADY_SECONDS else pause
        while not component.is_up:
            await asyncio.to_thread(component.kill)
            await asyncio.sleep(pause)
            pause = min(2 * pause + 0.25, LONGEST_PAUSE_SECONDS)
            await _try_to_start(component, tied_to)
        say(f"{component.title} is back")
        on_restart()


def stop(components: Sequence[Part], hurried: Callable[[], bool] = lambda: False) -> None:
    """Ask components to stop in parallel, and kill any that outlast their time limit."""
    # One that is still starting has nothing to save, and may not be listening for signals yet.
    asked = [component for component in components if component.is_up]
    for component in asked:
        component.ask_to_stop()
    start = time.monotonic()
    for component in asked:
        while (
            component.is_running
            and time.monotonic() < start + component.stop_seconds
            and not hurried()
        ):
            time.sleep(POLL_SECONDS / 2)
    for component in components:
        component.kill()


async def _wait_for_exit(component: Part, tied_to: Part | None) -> None:
    dependency = tied_to.child if tied_to else None
    await until(
        lambda: (
            not component.is_running or (dependency is not None and dependency.poll() is not None)
        )
    )
    component.is_up = False
    log = component.folder.log(component.name)
    say(f"{component.title} stopped; starting it again. Its log is {log}")


async def _try_to_start(component: Part, tied_to: Part | None) -> None:
    await until(lambda: tied_to is None or (tied_to.is_up and tied_to.is_running))
    try:
        await component.start()
    except (StackError, OSError) as error:
        say(f"{error}\nTrying again.")
