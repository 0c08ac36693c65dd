"""The unit of scheduling. `ledger.queue.flows` explains how requests are grouped into flows."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Flow:
    """A first-in, first-out queue of one tenant's requests, which has work to claim."""

    id: int
    tenant: str
    priority: int
    weight: float
    head: int
    """No request that is still to be claimed for the first time has a lower rank."""
    oldest: int
    """The `seq` of its next request."""
