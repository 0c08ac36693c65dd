"""What a replica asks of an engine, and the errors that tell it what to do next."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True, slots=True)
class Attempt:
    """One try at one request."""

    id: str
    """New for each attempt, so that an engine never confuses two tries at one request."""
    tenant: str
    url: str
    """`/v1/chat/completions`, `/v1/completions` or `/v1/embeddings`."""
    body: dict[str, Any]
    """An OpenAI body that has passed `queue_service.bodies`. `model` is the queue's name for it."""


@dataclass(frozen=True, slots=True)
class Delta:
    """New output of the first choice. The texts, joined, are the answer's text."""

    text: str
    token_ids: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Answer:
    """The whole OpenAI response, as if it had not been streamed."""

    response: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Load:
    running: int
    waiting: int
    cache_usage: float | None = None
    preemptions: int | None = None


class EngineError(Exception):
    """The base of what an engine raises. The message reaches users: it holds no secret."""


class BadRequestError(EngineError):
    """The request is at fault and would be again: fail it."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class PassingError(EngineError):
    """This attempt failed and another may not: retry it, a limited number of times."""


class BusyError(EngineError):
    """The engine turned the attempt away for now: pause, and hold it against nobody."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class EngineDeadError(EngineError):
    """The engine is gone, or never came up: replace it."""


class Engine(Protocol):
    """Started once and stopped once. No method blocks the event loop, which also heartbeats."""

    @property
    def slots(self) -> int | None:
        """How many attempts it runs at once, where that is known. It queues any more itself."""

    @property
    def revision(self) -> str | None:
        """Which weights answer, once started."""

    async def start(self) -> None:
        """Return once attempts can run, or raise `EngineDeadError` with the cause."""

    def run(self, attempt: Attempt) -> AsyncGenerator[Delta | Answer]:
        """Yield deltas and then one answer. Closing or cancelling this frees the slot."""

    async def load(self) -> Load:
        """Report the load, or raise `EngineDeadError`. An idle engine's death shows here."""

    async def stop(self) -> None:
        """Release everything, in bounded time, also after a failed or cancelled start."""
