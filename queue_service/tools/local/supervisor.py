"""The stack's long-running processes: start them, restart them if they die, and stop them."""

import asyncio
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from queue_service.tools.local import StackError, say
from queue_service.tools.local.children import (
    POLL_SECONDS,
    Child,
    Children,
    Command,
    until,
    wait_for_exit,
)

# Generous: a database may have a long log to replay.
START_SECONDS = 300


class Component(ABC):
    """One long-running process of the stack, such as Kafka or the API."""

    name: str
    title: str
    stop_signal: signal.Signals = signal.SIGTERM
    stop_seconds: float = 10

    def __init__(self, children: Children) -> None:
        self.children = children
        self.folder = children.folder
        self.child: Child | None = None
        self.is_up = False

    @abstractmethod
    async def prepare(self) -> Command:
        """Download and create what is missing, and return the command that starts it."""

    @abstractmethod
    async def is_ready(self) -> bool:
        """Whether the running component is ready for clients."""

    async def start(self) -> None:
        self.child = self.children.spawn(self.name, await self.prepare())
        deadline = time.monotonic() + START_SECONDS
        while self.is_running and not await self.is_ready():
            if time.monotonic() > deadline:
                raise self.failure(f"did not answer within {START_SECONDS} s")
            await asyncio.sleep(POLL_SECONDS)
        if not self.is_running:
            raise self.failure("did not start")
        self.is_up = True

    @property
    def is_running(self) -> bool:
        return self.child is not None and self.child.poll() is None

    @property
    def essential_pids(self) -> list[int]:
        """The processes that it can't run without."""
        return [self.child.pid] if self.child else []

    def ask_to_stop(self) -> None:
        if self.child is not None:
            self.child.send_signal(self.stop_signal)
            self.child.send_signal(signal.SIGCONT)  # It may have been paused.

    def kill(self) -> None:
        self.is_up = False
        self.children.kill(self.name)

    def failure(self, what: str) -> StackError:
        return StackError(self.children.explain(self.name, f"{self.title} {what}."))


STEADY_SECONDS = 10
LONGEST_PAUSE_SECONDS = 10


async def supervise(
    component: Component, on_restart: Callable[[], None], tied_to: Component | None = None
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


def stop(components: Sequence[Component], hurried: Callable[[], bool] = lambda: False) -> None:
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


async def _wait_for_exit(component: Component, tied_to: Component | None) -> None:
    dependency = tied_to.child if tied_to else None
    while component.is_running and (dependency is None or dependency.poll() is None):
        await wait_for_exit([*component.essential_pids, *([dependency.pid] if dependency else [])])
    component.is_up = False
    log = component.folder.log(component.name)
    say(f"{component.title} stopped; starting it again. Its log is {log}")


async def _try_to_start(component: Component, tied_to: Component | None) -> None:
    await until(lambda: tied_to is None or (tied_to.is_up and tied_to.is_running))
    try:
        await component.start()
    except (StackError, OSError) as error:
        say(f"{error}\nTrying again.")
