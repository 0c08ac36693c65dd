"""The scaling policy on a simulated day of bursty load, beside fixed fleets.

The rate estimator, the demand and the scaler are the service's own. The queue and the replicas
are a model. A replica takes 3 to 7 minutes to start, and its accelerator is paid for from when it
is asked for until a minute after it has drained. A fixed fleet is ready from the first second.
"""

import argparse
import math
import random
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import count
from typing import Any

import yaml

from benchmarks.day_load import DAY, DEADLINES, HOUR, RATE, RUN_SECONDS, Load, Queue, day_of_load
from benchmarks.report import spread
from queue_service.consumers.fleet.scaling.pools import PoolStatus
from queue_service.consumers.fleet.scaling.scaler import Scaler
from queue_service.consumers.maintenance.estimator import ModelEstimator
from queue_service.ledger.stats.demand import compute_demand
from queue_service.ledger.stats.queue_stats import QueueStats
from queue_service.settings import ModelSettings

START_SECONDS = (180, 420)
RELEASE_SECONDS = RUN_SECONDS + 60
POLICIES = ("{min: 0}", "{min: 2}", "{min: 0, clear_within: 12h}")


class Fixed:
    def __init__(self, replicas: int) -> None:
        self.existing = replicas
        self.starts = self.stops = self.changes = 0

    def ready(self, now: float) -> int:
        return self.existing

    def resize(self, queue: Queue, now: float) -> None:
        pass


class Scaled(Fixed):
    def __init__(self, replicas: dict[str, Any], seed: int) -> None:
        pool = {"name": "chat", "engine": "simulated", "accelerator": {"type": "H100"}}
        model = ModelSettings.model_validate(pool | {"replicas": replicas})
        super().__init__(model.replicas.min)
        self._scaler, self._estimator = Scaler([model]), ModelEstimator(QueueStats(), [], 0)
        self._chance = random.Random(seed)
        self._ready_at = [0.0] * self.existing

    def ready(self, now: float) -> int:
        return sum(at <= now for at in self._ready_at)

    def resize(self, queue: Queue, now: float) -> None:
        ready = self.ready(now)
        counts = [flow.counts(ready) for flow in queue.flows.values()]
        self._estimator.read(counts, now)
        batches = [flow.as_batch(now) for flow in queue.waiting if flow.kind == "batches"]
        expiries = [e for flow in queue.waiting if flow.kind != "batches" for e in flow.sample(now)]
        demand = compute_demand(counts, self._estimator.stats, batches, expiries)
        status = PoolStatus(self.existing, ready, is_stuck=False)
        [decision] = self._scaler.decide({"chat": demand}, [status], now)
        more = decision.count - self.existing
        self._ready_at += [now + self._chance.uniform(*START_SECONDS) for _ in range(more)]
        del self._ready_at[decision.count :]
        self.starts, self.stops = self.starts + max(more, 0), self.stops + max(-more, 0)
        self.existing, self.changes = decision.count, self.changes + bool(more)


@dataclass(frozen=True)
class Day:
    hours: float
    most: int
    starts: int
    changes: int
    missed: dict[str, int]
    waits: dict[str, Counter[float]]

    @property
    def missed_share(self) -> float:
        return sum(self.missed.values()) / sum(waits.total() for waits in self.waits.values())


def simulate(load: Load, fleet: Fixed, step: float) -> Day:
    """It goes on past midnight until nothing is queued."""
    queue, seconds, most = Queue(), 0.0, 0
    for n in count():
        if (now := n * step) >= DAY and not queue.waiting:
            break
        queue.step(load.get(n, []), round(fleet.ready(now) * RATE * step), now)
        fleet.resize(queue, now)
        seconds, most = seconds + fleet.existing * step, max(most, fleet.existing)
    missed, waits = {}, {}
    for kind in DEADLINES:
        flows = [flow for flow in queue.flows.values() if flow.kind == kind]
        missed[kind] = sum(flow.missed for flow in flows)
        waits[kind] = sum((flow.waits for flow in flows), Counter[float]())
    hours = (seconds + fleet.stops * RELEASE_SECONDS) / HOUR
    return Day(hours, most, fleet.starts, fleet.changes, missed, waits)


def work_hours(load: Load) -> float:
    return sum(requests for step in load.values() for _, requests in step) / RATE / HOUR


def compare(seed: int, options: argparse.Namespace) -> dict[str, Day]:
    load, step = day_of_load(seed, options.step), options.step
    days = {}
    for policy in options.replicas or POLICIES:
        fleet = Scaled({"max": options.max} | yaml.safe_load(policy), seed)
        days[f"scaled {policy}"] = simulate(load, fleet, step)
    same_cost = math.ceil(next(iter(days.values())).hours / 24)
    days["fixed, for the mean"] = simulate(load, Fixed(math.ceil(work_hours(load) / 24)), step)
    days["fixed, at least the first's hours"] = day = simulate(load, Fixed(same_cost), step)
    while any(day.missed.values()):
        day = simulate(load, Fixed(day.most + 1), step)
    days["fixed, for the peak (the least that misses none)"] = day
    print(f"seed {seed}: {work_hours(load):.0f} accelerator-hours of work", flush=True)
    return days


def percentile(waits: Counter[float], share: float) -> float:
    left = share * waits.total()
    for seconds in sorted(waits):
        if (left := left - waits[seconds]) <= 0:
            return seconds
    return 0


def report(name: str, days: list[Day]) -> None:
    print(f"\n{name}")
    print("  accelerator-hours:", spread([day.hours for day in days], ".0f"))
    print("  most replicas:    ", spread([day.most for day in days], ".0f"))
    print("  replicas started: ", spread([day.starts for day in days], ".0f"))
    print("  changes of size:  ", spread([day.changes for day in days], ".0f"))
    print("  deadlines missed: ", spread([day.missed_share for day in days], ".3%"))
    for kind in DEADLINES:
        missed = spread([day.missed[kind] for day in days], ",.0f")
        waits = spread([percentile(day.waits[kind], 0.95) for day in days], ",.0f")
        print(f"    {kind + ':':9}missed {missed}, 95% waited at most {waits} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--step", type=float, default=2, help="seconds between two decisions")
    parser.add_argument("--max", type=int, default=16)
    parser.add_argument("--replicas", action="append", help=f"such as '{POLICIES[-1]}'")
    options = parser.parse_args()
    results: dict[str, list[Day]] = defaultdict(list)
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        for name, day in compare(seed, options).items():
            results[name].append(day)
    for name, days in results.items():
        report(name, days)


if __name__ == "__main__":
    main()
