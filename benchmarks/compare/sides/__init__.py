"""One module for each system. It has `TITLE`, `describe(job)` and the context manager `start`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

Job = Literal["rate", "delay", "tokens"]
Response = dict[str, Any]


@dataclass(frozen=True)
class Setup:
    job: Job
    folder: Path
    """For its data. It is empty, unless one of our own sides is tried on an aged ledger."""
    engine: str | None
    """The base URL of the simulated accelerator, for `tokens`. The other jobs' takes no time."""


class Side(Protocol):
    def load(self, prompts: list[str]) -> None:
        """Submit them all, and return once every result is stored. This is what is timed."""

    def responses(self) -> list[Response]:
        """Those of the last `load`, in its order, read from where they were stored."""

    def ask(self, prompt: str) -> Response:
        """Submit one, and return its result as soon as a caller can have it."""
