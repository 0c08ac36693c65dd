"""The unit of scheduling. `ledger.queue.flows` explains how requests are grouped into flows."""

from dataclasses import dataclass
from typing import NamedTuple


class Share(NamedTuple):
    """A tenant's work at one priority, which is what fair shares are counted for."""

    priority: int
    tenant: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Flow:
    """A queue of one tenant's requests, which has work to claim."""

    id: int
    tenant: str
    priority: int
    weight: float
    head: int
    """No request that is still to be claimed for the first time has a lower rank."""
    oldest: int
    """The `seq` of its first request."""
    by_prefix: bool = False
    """Whether its requests have paths. Otherwise they are claimed strictly in order."""
    adapter: str = ""
    """The LoRA adapter of its requests, if they have one."""
    due: float | None = None
    """The seconds until its first request, or its batch, expires."""
    backlog: int = 0
    """How many requests have to end by then. Counted only if it has a deadline."""

    @property
    def share(self) -> Share:
        return Share(self.priority, self.tenant)
