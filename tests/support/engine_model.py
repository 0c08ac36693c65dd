"""A modelled server and its callers on a step clock, for testing a concurrency limit."""

import random
from collections import deque
from dataclasses import dataclass, field, replace
from statistics import fmean

from queue_service.consumers.replica.concurrency import ConcurrencyLimit
from queue_service.engines.http.server_queue import ServerQueue
from queue_service.engines.protocol import Load

STEP = 0.025
CAP = 2048


class Fixed(ConcurrencyLimit):
    def __init__(self, value):
        super().__init__(value, None)
        self.value = value

    def on_load(self, *_):
        pass


@dataclass(eq=False)
class Job:
    caller: "Caller"
    ticket: int
    size: int
    left: int


@dataclass(eq=False)
class Caller:
    concurrency: ConcurrencyLimit = field(default_factory=lambda: ConcurrencyLimit(CAP, None))
    demand: float = float("inf")
    """The most that it has to send at once."""
    queue: ServerQueue = field(default_factory=ServerQueue)
    in_flight: int = 0
    tokens: int = 0
    refusals: int = 0
    highest: int = 0
    polled_at: float = 0
    polls: int = 0


@dataclass
class Server:
    slots: int
    cache: float = float("inf")
    prompts: tuple = (20, 60)
    answers: tuple = (20, 140)
    prefill: float = 0
    """Seconds for each token that is read."""
    metrics: bool = True
    lag: int = 1
    """The steps between updates of its gauges."""
    limit: float = float("inf")
    retry_after: float | None = None
    seed: int = 0

    def __post_init__(self):
        self.now, self.steps, self.preemptions = 0.0, 0, 0
        self.running, self.waiting, self.gauges = [], deque(), Load(0, 0)
        self.random = random.Random(self.seed)

    def run(self, seconds, *callers):
        """Return the mean number waiting. The callers' counts are for this stretch alone."""
        for caller in callers:
            caller.tokens = caller.refusals = caller.polls = caller.highest = 0
        until, waiting = self.now + seconds, []
        while self.now < until:
            order = self.random.sample(callers, len(callers))
            # A caller hears of an end first, and its next request comes a step later.
            ended = self._step()
            for caller in order:
                self._poll(caller)
                self._top_up(caller)
            for job in ended:
                job.caller.in_flight -= 1
                job.caller.concurrency.on_ended(self.now)
            waiting.append(self._waiting)
        return fmean(waiting)

    def _step(self):
        used, seconds = sum(job.size + 1 for job in self.running), STEP
        while used > self.cache:
            self.waiting.appendleft(self.running.pop())
            used -= self.waiting[0].size + 1
            self.preemptions += 1
        while self.waiting and len(self.running) < self.slots:
            if used + self.waiting[0].size + 1 > self.cache:
                break
            self.running.append(job := self.waiting.popleft())
            used, seconds = used + job.size + 1, seconds + job.size * self.prefill
            job.caller.queue.mark_started(job.ticket, self.now + seconds)
        self.now, self.steps, self._waiting = self.now + seconds, self.steps + 1, len(self.waiting)
        for job in self.running:
            job.size, job.left, job.caller.tokens = (
                job.size + 1,
                job.left - 1,
                job.caller.tokens + 1,
            )
        ended = [job for job in self.running if not job.left]
        self.running = [job for job in self.running if job.left]
        if self.steps % self.lag == 0:
            figures = len(self.running), len(self.waiting), used / self.cache, self.preemptions
            self.gauges = Load(*figures, progress=self.steps)
        return ended

    def _poll(self, caller):
        if self.now - caller.polled_at < (0.1 if caller.concurrency.is_moving(self.now) else 1):
            return
        overdue = caller.queue.count_waiting(caller.in_flight, self.now)
        load = Load(caller.in_flight - len(caller.queue), overdue)
        if self.metrics:
            load = replace(self.gauges, waiting=max(self.gauges.waiting, load.waiting))
        caller.concurrency.on_load(load, caller.in_flight, self.now)
        caller.polled_at, caller.polls = self.now, caller.polls + 1

    def _top_up(self, caller):
        room = caller.concurrency.room(caller.in_flight, self.now)
        count = max(0, min(room, caller.demand - caller.in_flight))
        if count == room > 0:
            caller.concurrency.on_filled()
        taken = min(count, max(0, self.limit - len(self.running) - len(self.waiting)))
        for _ in range(taken):
            lengths = self.random.randint(*self.prompts), self.random.randint(*self.answers)
            self.waiting.append(Job(caller, caller.queue.add(self.now), *lengths))
        caller.in_flight += taken
        caller.highest = max(caller.highest, caller.in_flight)
        for unanswered in reversed(range(count - taken)):
            caller.refusals += 1
            caller.concurrency.on_refused(caller.in_flight + unanswered, self.retry_after, self.now)
