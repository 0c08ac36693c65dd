"""The interface between a replica and its engine, and the errors that an engine raises.

The type of an error decides what the replica does next.
"""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """The output of earlier attempts on the same weights: their deltas, concatenated.

    The text may lag the tokens, by part of a character or by a possible start of a stop string. The
    tokens may already be the complete answer.
    """

    text: str
    token_ids: tuple[int, ...]


@dataclass(slots=True)
class Attempt:
    """One try at running a request on an engine."""

    id: str
    """Unique to this attempt, so that an engine never confuses two attempts at one request."""
    tenant: str
    url: str
    """One of `protocol.bodies.BODIES`, other than `/v1/responses`."""
    body: dict[str, Any]
    """An OpenAI body, validated by `protocol.bodies`. `model` is the service's name for it."""
    checkpoint: Checkpoint | None = None
    """Where to resume. Deltas continue its text. The answer and its usage include it."""
    adapter: str = ""
    """A name under the model's `adapters`, or '' for the model itself."""

    @property
    def cache_scope(self) -> str:
        """Attempts may share a prefix cache only if this is the same.

        A tenant could detect another's prompts by timing, and an adapter changes what is cached.
        """
        return f"{self.tenant} {self.adapter}" if self.adapter else self.tenant


@dataclass(slots=True)
class Delta:
    """New output of the first choice. The deltas' texts concatenate to the answer's text.

    Any other output yields an empty delta, so that the watchdog sees progress.
    """

    text: str
    token_ids: tuple[int, ...] | None = ()
    """None if the engine can't resume from this output. No checkpoint then includes it."""
    new_tokens: int | None = field(default=None, compare=False)
    """The number of new tokens in all choices, if that differs from `len(token_ids)`."""
    prompt_tokens: int | None = field(default=None, compare=False)
    """The number of prompt tokens processed so far, if the engine knows it."""


@dataclass(frozen=True, slots=True)
class Restart:
    """The answer starts over: discard the checkpoint and any earlier deltas."""


@dataclass(slots=True)
class Answer:
    """The complete OpenAI response, in its non-streaming form."""

    response: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Load:
    """An engine's current load, from which the replica sets its concurrency limit.

    On a shared server, it includes other clients' requests.
    """

    running: int
    waiting: int
    cache_usage: float | None = None
    preemptions: int | None = None
    progress: float | None = None
    """Changes whenever the engine works, including on a long prompt or for another client."""


class EngineError(Exception):
    """The base class of engine errors. Users see the message, so it must not contain secrets."""


class BadRequestError(EngineError):
    """The request itself is invalid. The replica fails it without a retry."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class TransientError(EngineError):
    """This attempt failed, but another may succeed. The replica retries it a few times."""


class BusyError(EngineError):
    """The engine can't take the attempt now. The replica sends less, and counts no failure."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class EngineDeadError(EngineError):
    """The engine has died or failed to start. The replica replaces it."""


class EngineStuckError(EngineError):
    """The engine can't be stopped except by ending this process."""


class Engine(Protocol):
    """Runs attempts on one model. It is started once and stopped once.

    No method may block the event loop, which also sends the replica's heartbeats.
    """

    @property
    def slots(self) -> int | None:
        """How many attempts it runs at once, if known. It queues any others itself."""

    @property
    def revision(self) -> str | None:
        """The revision of the loaded weights. Valid after `start`."""

    async def start(self) -> None:
        """Return once attempts can run, or raise `EngineDeadError` with the cause."""

    def run(self, attempt: Attempt) -> AsyncGenerator[Restart | Delta | Answer]:
        """Yield deltas and then one answer. Closing or cancelling this frees the slot."""

    async def load(self) -> Load:
        """Return the load, or raise `EngineDeadError`. This detects an idle engine's death."""

    async def stop(self) -> None:
        """Release all resources in bounded time, even after a failed or cancelled start.

        Raises `EngineStuckError` if that is impossible.
        """
