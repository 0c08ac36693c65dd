"""A replica's memory budget for large requests, and the order in which flows wait for it.

If a flow's next request doesn't fit, the flow waits here, and the request stays in the queue where
any replica can claim it. Freed memory goes to waiting flows first, so smaller requests can't starve
a large one. A request over the limit counts as the limit, and so runs without any other large
request. Small requests are not counted, and continue meanwhile.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Protocol

from queue_service.protocol.footprints import SMALL_BYTES
from queue_service.scheduling.flow import Flow


class SizedClaim(Protocol):
    """What the budget needs to know of a claim."""

    @property
    def token(self) -> int: ...
    @property
    def flow(self) -> int: ...
    @property
    def tenant(self) -> str: ...
    @property
    def footprint(self) -> int: ...


class MemoryBudget:
    """Tracks the bytes that a replica's large requests hold, and the flows that wait."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._held: dict[int, SizedClaim] = {}
        self._waiting: dict[int, tuple[Flow, int]] = {}
        """By flow, in the order in which they began to wait, with the bytes that each needs."""

    @property
    def spare(self) -> int:
        """The bytes that are free, and that no waiting flow needs."""
        return self._free - sum(size for _, size in self._waiting.values())

    @property
    def waiting(self) -> list[Flow]:
        return [flow for flow, _ in self._waiting.values()]

    def reserved(self) -> dict[Flow, int]:
        """Return the waiting flows whose next request fits now, each with that request's size.

        They are served by priority, then by the bytes that the tenant holds per unit of weight.
        """
        if not self._waiting:
            return {}
        held = Counter[str]()
        for claim in self._held.values():
            held[claim.tenant] += claim.footprint

        def sort_key(entry: tuple[Flow, int]) -> tuple[int, float]:
            return -entry[0].priority, held[entry[0].tenant] / entry[0].weight

        reserved, free = {}, self._free
        for flow, size in sorted(self._waiting.values(), key=sort_key):
            if (free := free - size) < 0:
                break
            reserved[flow] = size
        return reserved

    def add(self, claim: SizedClaim) -> None:
        self._waiting.pop(claim.flow, None)
        if claim.footprint > SMALL_BYTES:
            self._held[claim.token] = claim

    def remove(self, token: int) -> None:
        self._held.pop(token, None)

    def wait(self, flow: Flow, size: int) -> None:
        self._waiting[flow.id] = flow, size

    def stop_waiting(self, flow_id: int) -> None:
        self._waiting.pop(flow_id, None)

    def keep_waiting(self, flow_ids: Iterable[int]) -> None:
        """Stop waiting for all flows except these, which still have work."""
        for flow_id in self._waiting.keys() - flow_ids:
            del self._waiting[flow_id]

    @property
    def _free(self) -> int:
        return self.limit - sum(claim.footprint for claim in self._held.values())
