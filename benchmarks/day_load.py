"""A seeded day of work, and a queue that serves it in whole requests, a step at a time."""

import math
import random
from collections import Counter, deque
from dataclasses import dataclass, field

from queue_service.ledger.stats.deadlines import PROBES, Expiry, OpenBatch
from queue_service.ledger.stats.queue_stats import FlowCounts

HOUR, DAY = 3600, 86_400
RATE = 20
"""Requests a second of one replica."""
TOKENS = 400
RUN_SECONDS = 6
DEADLINES = {"tight": 120, "stream": 900, "bursts": 1800, "batches": DAY}

Load = dict[int, list[tuple[str, int]]]
"""For each step, the flows that get requests, and how many."""


def day_of_load(seed: int, step: float) -> Load:
    """Two streams from 06:00 to 24:00 with 4 surges, 10 bursts, and 2 batches."""
    chance = random.Random(seed)
    starts = [chance.uniform(8, 22) * HOUR for _ in range(4)]
    surges = [(at, at + chance.uniform(600, 1800), chance.uniform(2, 4)) for at in starts]
    load: Load = {}
    for n in range(int(6 * HOUR / step), int(DAY / step)):
        now = n * step
        rate = 40 * math.sin(math.pi * (now - 6 * HOUR) / (18 * HOUR)) ** 2
        rate *= max((times for begin, end, times in surges if begin <= now < end), default=1)
        shares = (("tight", 0.2), ("stream", 0.8))
        load[n] = [(name, _poisson(chance, rate * share * step)) for name, share in shares]
    sized = [("bursts", min(chance.lognormvariate(10.3, 0.8), 150_000)) for _ in range(10)]
    sized += [(f"batches {n}", chance.uniform(200_000, 600_000)) for n in range(2)]
    for name, count in sized:
        load.setdefault(int(chance.uniform(0, 22 * HOUR) / step), []).append((name, int(count)))
    return load


def _poisson(chance: random.Random, mean: float) -> int:
    count, left = 0, mean - chance.expovariate(1)
    while left > 0:
        count, left = count + 1, left - chance.expovariate(1)
    return count


@dataclass
class Flow:
    """One tenant's. A group is requests that came together: when, and how many still wait."""

    id: int
    name: str
    groups: deque[tuple[float, int]] = field(default_factory=deque)
    runs: deque[tuple[float, int]] = field(default_factory=deque)
    admitted: int = 0
    queued: int = 0
    served: int = 0
    missed: int = 0
    waits: Counter[float] = field(default_factory=Counter)

    @property
    def kind(self) -> str:
        return self.name.split()[0]

    @property
    def running(self) -> int:
        return sum(count for _, count in self.runs)

    def add(self, count: int, now: float) -> None:
        if count:
            self.groups.append((now, count))
            self.admitted, self.queued = self.admitted + count, self.queued + count

    def age(self, now: float) -> None:
        while self.runs and self.runs[0][0] <= now:
            self.served += self.runs.popleft()[1]
        while self.groups and self.groups[0][0] + DEADLINES[self.kind] < now + RUN_SECONDS:
            came, count = self.groups.popleft()
            self.queued, self.missed = self.queued - count, self.missed + count
            self.waits[now - came] += count

    def start(self, count: int, now: float) -> None:
        self.runs.append((now + RUN_SECONDS, count))
        self.queued -= count
        while count:
            came, waiting = self.groups.popleft()
            taken = min(count, waiting)
            self.waits[now - came] += taken
            count -= taken
            if waiting > taken:
                self.groups.appendleft((came, waiting - taken))

    def counts(self, replicas: int) -> FlowCounts:
        return FlowCounts(
            id=self.id,
            name=self.name,
            model="chat",
            tenant=self.name,
            priority=0,
            batch_id=self.name if self.kind == "batches" else "",
            has_ready=self.queued > 0,
            admitted=self.admitted,
            unfinished=self.queued + self.running,
            served=self.served,
            tokens=self.served * TOKENS,
            running=self.running,
            replicas=replicas,
        )

    def sample(self, now: float) -> list[Expiry]:
        """The evenly spaced requests that the ledger would look at."""
        places = deque((self.queued - 1) * n // PROBES for n in range(PROBES + 1))
        found, passed = [], 0
        for came, count in self.groups:
            passed += count
            while places and places[0] < passed:
                seconds = came + DEADLINES[self.kind] - now
                found.append(Expiry(flow=self.id, ahead=places.popleft(), seconds=seconds))
        return found

    def as_batch(self, now: float) -> OpenBatch:
        seconds = self.groups[0][0] + DAY - now
        return OpenBatch(
            id=self.name, tenant=self.name, model="chat", lines=0, is_loaded=True, seconds=seconds
        )


class Queue:
    def __init__(self) -> None:
        self.flows: dict[str, Flow] = {}

    def step(self, arrivals: list[tuple[str, int]], capacity: int, now: float) -> None:
        """Tenants share the capacity evenly, and none takes more than it has queued."""
        for name, count in arrivals:
            if name not in self.flows:
                self.flows[name] = Flow(len(self.flows), name)
            self.flows[name].add(count, now)
        for flow in self.flows.values():
            flow.age(now)
        waiting = sorted(self.waiting, key=lambda flow: flow.queued)
        for n, flow in enumerate(waiting):
            taken = min(flow.queued, capacity // (len(waiting) - n))
            flow.start(taken, now)
            capacity -= taken

    @property
    def waiting(self) -> list[Flow]:
        return [flow for flow in self.flows.values() if flow.queued]
