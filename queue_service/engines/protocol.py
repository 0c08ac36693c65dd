"""What a replica asks of an engine, and the errors that tell it what to do next."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """The deltas of earlier attempts on the same weights, joined.

    The text may lag the tokens, by half a character or by what could become a stop string. The
    tokens may already be the whole answer.
    """

    text: str
    token_ids: tuple[int, ...]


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
    checkpoint: Checkpoint | None = None
    """Where to go on. Deltas continue its text, and the answer is whole, usage included."""


@dataclass(frozen=True, slots=True)
class Delta:
    """New output of the first choice. The texts, joined, are the answer's text.

    Any other output gives an empty delta, so that the watchdog sees the engine at work.
    """

    text: str
    token_ids: tuple[int, ...] | None = ()
    """None where the engine could not go on from this output. Then no checkpoint includes it."""
    made: int | None = field(default=None, compare=False)
    """The new tokens of all choices, where those are not just `token_ids`."""
    prompt_tokens: int | None = field(default=None, compare=False)
    """The tokens of the prompts that have been read, where the engine knows."""


@dataclass(frozen=True, slots=True)
class Restart:
    """The answer starts over: the checkpoint, and any deltas before this, no longer count."""


@dataclass(frozen=True, slots=True)
class Answer:
    """The whole OpenAI response, as if it had not been streamed."""

    response: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Load:
    """What the replica sets its level by. On a shared server, it counts everybody's requests."""

    running: int
    waiting: int
    cache_usage: float | None = None
    preemptions: int | None = None
    progress: float | None = None
    """Changes while the engine works, also on a long prompt or for somebody else."""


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
    """The engine turned the attempt away for now: send less, and hold it against nobody."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class EngineDeadError(EngineError):
    """The engine is gone, or never came up: replace it."""


class EngineStuckError(EngineError):
    """The engine can't be stopped short of ending this process."""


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

    def run(self, attempt: Attempt) -> AsyncGenerator[Restart | Delta | Answer]:
        """Yield deltas and then one answer. Closing or cancelling this frees the slot."""

    async def load(self) -> Load:
        """Report the load, or raise `EngineDeadError`. An idle engine's death shows here."""

    async def stop(self) -> None:
        """Release everything, in bounded time, also after a failed or cancelled start.

        Raises `EngineStuckError` where that can't be done.
        """
