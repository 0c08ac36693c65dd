"""Decide which calls go to the overflow topic, so that bulk work delays no small request.

Intake reads a topic in order, so a request waits for all that was written there before it. Each
tenant may therefore have only a little unadmitted work on the accepted topic. The excess goes to
the overflow topic, which has its own reader. Only the excess does, because only within one topic is
a key's first body sure to win while Postgres is down.

A call counts only against those of about its size or larger. So a tenant's small call also passes
its own large ones.
"""

from collections import defaultdict
from collections.abc import Sequence

from queue_service.protocol.request import Request

AHEAD_BYTES = 4 << 20
"""Calls overflow once their tenant has this much unadmitted, in calls that are no larger."""

_LEAST_BYTES = 4 << 10
"""Admitting any request costs about as much as a body of this size."""


class _Calls:
    """The newest unadmitted calls of one size class, as many as it takes to pass the limit."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}
        """By the id of each call's last request."""
        self.total = 0

    def add(self, request_id: str, size: int) -> None:
        self.discard(request_id)
        self.sizes[request_id] = size
        self.total += size
        while self.total - self.sizes[oldest := next(iter(self.sizes))] >= AHEAD_BYTES:
            self.discard(oldest)

    def discard(self, request_id: str) -> None:
        self.total -= self.sizes.pop(request_id, 0)


class UnadmittedCalls:
    """One tenant's calls that this process has accepted and intake has not reached."""

    def __init__(self) -> None:
        self._classes: dict[int, _Calls] = defaultdict(_Calls)

    @property
    def request_ids(self) -> list[str]:
        """A request of each call. Its admission stands for that of the call."""
        return [request_id for calls in self._classes.values() for request_id in calls.sizes]

    def add(self, requests: Sequence[Request]) -> bool:
        """Count a call, and return whether it overflows."""
        size = sum(max(_size(request), _LEAST_BYTES) for request in requests)
        if size <= _LEAST_BYTES:
            return False  # Intake admits these faster than the API can accept them.
        size_class = size.bit_length() // 2
        ahead = sum(calls.total for its, calls in self._classes.items() if its <= size_class)
        self._classes[size_class].add(requests[-1].id, size)
        return ahead >= AHEAD_BYTES

    def discard(self, request_id: str) -> None:
        for calls in self._classes.values():
            calls.discard(request_id)


def _size(request: Request) -> int:
    return len(request.body or b"") + len(request.metadata or b"")
