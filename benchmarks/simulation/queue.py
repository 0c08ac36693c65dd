"""One flow in memory, which answers the policy's queries as `ledger.queue.candidates` does."""

from bisect import bisect_left, insort
from itertools import islice, takewhile

from benchmarks.simulation.workloads import Request
from queue_service.scheduling.flow import Flow
from queue_service.scheduling.prefix_order import (
    FIRST_REQUESTS,
    NEW_REQUESTS,
    RELATIVES,
    Candidate,
    Lookup,
    WindowQuery,
)

FLOW = Flow(id=1, tenant="default", priority=0, weight=1, head=0, oldest=0, by_prefix=True)


class Queue:
    def __init__(self) -> None:
        self.requests: dict[int, Request] = {}
        self._by_path: list[tuple[bytes, int]] = []

    def add(self, seq: int, request: Request) -> None:
        self.requests[seq] = request
        insort(self._by_path, (request.path, seq))

    def take(self, seq: int) -> Request | None:
        if request := self.requests.pop(seq, None):
            del self._by_path[bisect_left(self._by_path, (request.path, seq))]
        return request

    def window(self, query: WindowQuery) -> list[Candidate]:
        new = islice(takewhile(query.tail.__le__, reversed(self.requests)), NEW_REQUESTS)
        seqs = {*islice(self.requests, FIRST_REQUESTS), *new, *query.seqs}
        return [self._candidate(seq) for seq in seqs if seq in self.requests]

    def relatives(self, lookups: list[Lookup]) -> list[Candidate]:
        seqs = set()
        for path, prefix in lookups:
            at = bisect_left(self._by_path, (path, 0))
            near = self._by_path[max(at - RELATIVES, 0) : at + RELATIVES]
            seqs |= {seq for other, seq in near if other.startswith(prefix)}
        return list(map(self._candidate, seqs))

    def _candidate(self, seq: int) -> Candidate:
        request = self.requests[seq]
        return Candidate(seq, FLOW.id, True, seq, request.path, request.arrives_at)
