"""Run requests on a simulated fleet, under the policy or in order of arrival."""

import heapq
import itertools
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.simulation.engine import SLOTS, Engine, Sequence
from benchmarks.simulation.queue import FLOW, Queue
from benchmarks.simulation.workloads import Request
from queue_service.consumers.replica.concurrency import ConcurrencyLimit
from queue_service.engines.protocol import Load
from queue_service.scheduling.fair import FairScheduler
from queue_service.scheduling.prefill import load_of
from queue_service.scheduling.prefix_order import PrefixOrder
from queue_service.scheduling.slots import Slots

_READING_SECONDS = 0.25


@dataclass
class Outcome:
    computed: int
    """The prompt tokens that the engines computed."""
    seconds: float
    waits: dict[Request, float]
    """The time from each request's arrival to its first token."""
    ended_by_replica: list[int]

    def wait(self, percentile: int) -> float:
        return statistics.quantiles(self.waits.values(), n=100)[percentile - 1]


class Replica:
    """Claims as `consumers.replica` does, and steps its engine."""

    def __init__(self, fleet: "Fleet", cache_tokens: int) -> None:
        self.engine, self.order, self.ended = Engine(cache_tokens), PrefixOrder(), 0
        self._fleet = fleet
        self._slots = Slots(FairScheduler(), self)
        self._limit, self._prefill = ConcurrencyLimit(4096, SLOTS), self._slots.prefill
        self._held: dict[int, Request] = {}
        self._is_stepping = False
        self._read_at = self._wake_at = 0.0

    def can_resume(self, token: int) -> bool:
        return True

    def is_streamed(self, token: int) -> bool:
        return False

    def fill(self) -> None:
        now = self._fleet.now
        while self._fleet.queue.requests and (count := self._limit.room(len(self._held), now)):
            if not self._claim(count, now):
                break
        if len(self._held) >= self._limit.value:
            self._limit.on_filled()
        for token in self._slots.arrange(self._limit.value, self._limit.capacity(now), now).sent:
            self.engine.waiting.append(Sequence(token, self._held[token]))
        if not self._is_stepping and (self.engine.waiting or self.engine.running):
            self._is_stepping = True
            seconds, started, ended = self.engine.step()
            self._fleet.at(now + seconds, partial(self._end_step, started, ended))

    def _claim(self, count: int, now: float) -> bool:
        queue, order, unread = self._fleet.queue, self.order, self._slots.unread()
        if (prefill := self._prefill.room(unread, has_backlog=order.has_backlog(FLOW.id))) <= 0:
            return False
        if lookups := order.lookups():
            order.add_relatives(queue.relatives(lookups), now)
        if query := order.query(FLOW, count, now):
            order.set_window(FLOW.id, queue.window(query), now)
        load = load_of(unread, len(self._held), self._limit.value)
        chosen = order.choose(FLOW, count, prefill=prefill, load=load, now=now)
        for row in chosen:
            self._held[row.seq] = queue.take(row.seq)
            match = order.start(FLOW.id, row.seq, row.path, now)
            self._slots.add(row.seq, FLOW.share, now, row.path, match)
            for peer in self._fleet.replicas:
                if peer is not self:
                    peer.order.start_elsewhere(self, FLOW.id, row.seq, row.path)
        if not chosen and (ready_at := order.ready_at(FLOW.id)) and ready_at != self._wake_at:
            self._wake_at = ready_at
            self._fleet.at(ready_at, self.fill)
        return bool(chosen)

    def _end_step(self, started: list[Sequence], ended: list[Sequence]) -> None:
        now, engine = self._fleet.now, self.engine
        for sequence in started:
            self._slots.start(sequence.token, now)
            self._fleet.waits[sequence.request] = now - sequence.request.arrives_at
        for sequence in ended:
            self._slots.remove(sequence.token)
            self._limit.on_ended(now)
            del self._held[sequence.token]
        self.ended += len(ended)
        if now - self._read_at >= _READING_SECONDS:
            self._read_at, sent = now, self._slots.in_engine
            running, waiting = len(engine.running), len(engine.waiting)
            self._limit.on_load(Load(running, waiting, progress=now), sent, now)
            unread = self._slots.unread_in_engine()
            self._prefill.on_load(unread, sent=sent, running=running, waiting=waiting)
        self._is_stepping = False
        self.fill()


class InOrderReplica(Replica):
    """Takes the oldest request whenever fewer than two wait in its engine."""

    def _claim(self, count: int, now: float) -> bool:
        if len(self._held) - len(self.engine.running) >= 2:
            return False
        seq = next(iter(self._fleet.queue.requests))
        self._held[seq] = self._fleet.queue.take(seq)
        self._slots.add(seq, FLOW.share, now)
        return True


class Fleet:
    def __init__(
        self, kind: type[Replica] = Replica, replicas: int = 4, cache_tokens: int = 400_000
    ) -> None:
        self.now, self.queue = 0.0, Queue()
        self.waits: dict[Request, float] = {}
        self.replicas = [kind(self, cache_tokens) for _ in range(replicas)]
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()
        for replica in self.replicas:
            replica.order.keep_peers([peer for peer in self.replicas if peer is not replica])

    def at(self, when: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (when, next(self._numbers), action))

    def run(self, requests: list[Request]) -> Outcome:
        """Run requests, given in order of arrival. Each needs a path."""
        for when, group in itertools.groupby(enumerate(requests), lambda r: r[1].arrives_at):
            self.at(when, partial(self._admit, list(group)))
        while self._events:
            self.now, _, action = heapq.heappop(self._events)
            action()
        computed = sum(replica.engine.computed for replica in self.replicas)
        return Outcome(computed, self.now, self.waits, [r.ended for r in self.replicas])

    def _admit(self, group: list[tuple[int, Request]]) -> None:
        for seq, request in group:
            self.queue.add(seq, request)
        for replica in self.replicas:
            replica.order.notice(FLOW.id)
            replica.fill()
