"""One long-running process of the stack."""

import asyncio
import signal
import time
from abc import ABC, abstractmethod

from queue_service.tools.local import StackError
from queue_service.tools.local.children import POLL_SECONDS, Child, Children, Command

# Generous: a database may have a long log to replay.
START_SECONDS = 300


class Part(ABC):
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
    async def answers(self) -> bool:
        """Whether the running component is ready for clients."""

    async def start(self) -> None:
        self.child = self.children.spawn(self.name, await self.prepare())
        deadline = time.monotonic() + START_SECONDS
        while self.is_running and not await self.answers():
            if time.monotonic() > deadline:
                raise self.failure(f"did not answer within {START_SECONDS} s")
            await asyncio.sleep(POLL_SECONDS)
        if not self.is_running:
            raise self.failure("did not start")
        self.is_up = True

    @property
    def is_running(self) -> bool:
        return self.child is not None and self.child.poll() is None

    def ask_to_stop(self) -> None:
        if self.child is not None:
            self.child.send_signal(self.stop_signal)
            self.child.send_signal(signal.SIGCONT)  # It may have been paused.

    def kill(self) -> None:
        self.is_up = False
        self.children.kill(self.name)

    def failure(self, what: str) -> StackError:
        return StackError(self.children.explain(self.name, f"{self.title} {what}."))
