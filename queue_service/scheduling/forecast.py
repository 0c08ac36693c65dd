"""Predict a queued request's position and start time under `scheduling.fair`.

The model treats work as a fluid of tokens. By any moment, a priority has received what the higher
ones left of the fleet's output. Its tenants have split that by weight, and each tenant's flows
evenly, and none has taken more than its backlog plus its steady arrivals. A request starts once its
flow has received the tokens of the requests ahead of it.

That split is computed on demand at fixed grid points, and a request is interpolated between two of
them. So a thousand requests among a thousand flows cost little more than one.

A fluid model has no order within a round, so the first turns are also simulated one by one.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

_PLAYED_TURNS = 1000
_DOUBLINGS, _RUNGS_A_DOUBLING = 64, 256
_BEND = 0.004
"""Grid points this close to a straight line, relative to their value, need none between them."""
_LEAST_SPARE = 0.05
"""Where higher priorities leave less of the fleet than this, an ETA would be mostly noise."""


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Demand:
    """One flow's backlog and arrivals, as input to a forecast."""

    tenant: str
    priority: int = 0
    weight: float = 1
    size: float = 1
    """The tokens of an average request."""
    backlog: int = 0
    arrivals: float = 0
    """Requests per second."""
    oldest: int = 0
    """Breaks ties between flows with equal usage: the lower number goes first."""


@dataclass(frozen=True, slots=True)
class _Rung:
    """The state of one priority after it has received `tokens`."""

    tokens: float
    allowances: dict[str, float]
    """The most tokens that any one flow of each tenant has received."""
    started: float
    """How many of the requests that are queued now have started."""

    def started_of(self, flow: Demand) -> float:
        return min(self.allowances[flow.tenant] / flow.size, flow.backlog)


class Forecast:
    """Predicts positions and ETAs from one snapshot of a model's flows."""

    def __init__(self, flows: Sequence[Demand], rate: float | None) -> None:
        """`rate` is the fleet's tokens per second, if known."""
        self._flows = flows
        self._rate = rate
        self._levels: dict[int, _Level] = {}

    def place(self, flow: Demand, ahead: int, delay: float = 0) -> tuple[int, float | None]:
        """Return the position and ETA of a request that can't start for `delay` seconds."""
        if flow.priority not in self._levels:
            self._levels[flow.priority] = _Level(self._flows, flow.priority, self._rate)
        return self._levels[flow.priority].place(flow, ahead, delay)


class _Level:
    """The flows of one priority."""

    def __init__(self, flows: Sequence[Demand], priority: int, rate: float | None) -> None:
        higher = [flow for flow in flows if flow.priority > priority]
        self._higher_requests = sum(flow.backlog for flow in higher)
        self._higher_tokens = sum(flow.backlog * flow.size for flow in higher)
        spare = (rate or 0) - sum(flow.arrivals * flow.size for flow in higher)
        self._spare = spare if rate and spare > _LEAST_SPARE * rate else None
        self._tenants: dict[str, list[Demand]] = defaultdict(list)
        for flow in flows:
            if flow.priority == priority:
                self._tenants[flow.tenant].append(flow)
        self._rungs: dict[int, _Rung] = {}
        self._turns = _play(list(self._tenants.values()))
        self._played: dict[tuple[Demand, int], int] = {}
        self._to_play = self._turns_worth_playing()

    def place(self, flow: Demand, ahead: int, delay: float) -> tuple[int, float | None]:
        if (before := self._turn_of(flow, ahead)) is None:
            before, tokens = self._poured(flow, ahead)
        else:
            tokens = self._tokens_for(before + 0.5)
        if (seconds := self._seconds(tokens)) is not None and seconds < delay:
            seconds, before = delay, max(before, self._started_within(delay))
        return 1 + self._higher_requests + before, seconds

    def _turns_worth_playing(self) -> int:
        waiting = sum(flow.backlog > 0 for its in self._tenants.values() for flow in its)
        if waiting < 2:
            return 0
        # The simulation ignores arrivals, which take turns from a sibling flow's backlog.
        is_mixed = any(len(its) > 1 and f.arrivals for its in self._tenants.values() for f in its)
        return waiting if is_mixed and self._spare else waiting + _PLAYED_TURNS

    def _turn_of(self, flow: Demand, ahead: int) -> int | None:
        if ahead < min(flow.backlog, self._to_play) and (flow, ahead) not in self._played:
            for turn in islice(self._turns, self._to_play - len(self._played)):
                self._played[turn] = len(self._played)
                if turn == (flow, ahead):
                    break
        return self._played.get((flow, ahead))

    def _poured(self, flow: Demand, ahead: int) -> tuple[int, float]:
        """Return how many requests and tokens go before this one, by the fluid model."""
        needed = (ahead + 0.5) * flow.size
        low, high, part = self._find(lambda rung: rung.allowances[flow.tenant], needed)
        others = _between(*(r.started - r.started_of(flow) for r in (low, high)), part=part)
        least = self._to_play if ahead < flow.backlog else 0
        return max(ahead + round(others), least), _between(low.tokens, high.tokens, part=part)

    def _tokens_for(self, started: float) -> float:
        low, high, part = self._find(lambda rung: rung.started, started)
        return _between(low.tokens, high.tokens, part=part)

    def _started_within(self, seconds: float) -> int:
        tokens = seconds * (self._spare or 0) - self._higher_tokens
        low, high, part = self._find(lambda rung: rung.tokens, tokens)
        return round(_between(low.started, high.started, part=part))

    def _seconds(self, tokens: float) -> float | None:
        return None if self._spare is None else (self._higher_tokens + tokens) / self._spare

    def _find(self, measure: Callable[[_Rung], float], goal: float) -> tuple[_Rung, _Rung, float]:
        """Return the points around where `measure` reaches `goal`, and the fraction between them."""
        index, step, is_straight = 0, _DOUBLINGS * _RUNGS_A_DOUBLING, False
        while step > 1 and not is_straight:
            step //= 2
            low, middle, high = (self._rung(index + n * step) for n in range(3))
            is_straight = step < _RUNGS_A_DOUBLING and _is_straight(low, middle, high, measure)
            index += step if measure(middle) < goal else 0
        low, high = self._rung(index), self._rung(index + step)
        return low, high, (goal - measure(low)) / ((measure(high) - measure(low)) or 1)

    def _rung(self, index: int) -> _Rung:
        if index not in self._rungs:
            self._rungs[index] = self._split(2 ** (index / _RUNGS_A_DOUBLING) - 1)
        return self._rungs[index]

    def _split(self, tokens: float) -> _Rung:
        seconds = self._seconds(tokens) or 0
        wants = {
            name: [(flow.backlog + flow.arrivals * seconds) * flow.size for flow in its]
            for name, its in self._tenants.items()
        }
        weights = {name: its[0].weight for name, its in self._tenants.items()}
        share, surplus = _fill(tokens, [(sum(wants[name]), weights[name]) for name in wants])
        allowances, started = {}, 0.0
        for name, its in self._tenants.items():
            allowed = share * weights[name] + surplus
            if len(its) > 1:
                allowed = sum(_fill(allowed, [(want, 1) for want in wants[name]]))
            allowances[name] = allowed
            started += sum(min(allowed / flow.size, flow.backlog) for flow in its)
        return _Rung(tokens, allowances, started)


def _fill(amount: float, wants: list[tuple[float, float]]) -> tuple[float, float]:
    """Share `amount` by weight, up to each want. Return the share per weight, and the surplus."""
    weights = sum(weight for _, weight in wants)
    share = 0.0
    for share, weight in sorted((want / weight, weight) for want, weight in wants):
        if share * weights >= amount:
            return amount / weights, 0
        amount -= share * weight
        weights -= weight
    return share, amount


def _is_straight(low: _Rung, middle: _Rung, high: _Rung, measure: Callable[[_Rung], float]) -> bool:
    part = (middle.tokens - low.tokens) / (high.tokens - low.tokens)
    return all(
        abs(_between(read(low), read(high), part=part) - read(middle)) <= _BEND * read(middle)
        for read in (measure, lambda rung: rung.started)
    )


def _between(low: float, high: float, *, part: float) -> float:
    return low + (high - low) * part


def _play(tenants: list[list[Demand]]) -> Iterator[tuple[Demand, int]]:
    """Yield each queued request as its flow and its index there, in scheduling order."""
    circles = [
        sorted((0.0, flow.oldest, index, 0) for index, flow in enumerate(its) if flow.backlog)
        for its in tenants
    ]
    waiting = sorted((0.0, circle[0][1], index) for index, circle in enumerate(circles) if circle)
    while waiting:
        tenant_used, tenant_oldest, tenant = heapq.heappop(waiting)
        used, oldest, index, number = heapq.heappop(circles[tenant])
        flow = tenants[tenant][index]
        yield flow, number
        if number + 1 < flow.backlog:
            heapq.heappush(circles[tenant], (used + flow.size, oldest, index, number + 1))
        if circles[tenant]:
            heapq.heappush(waiting, (tenant_used + flow.size / flow.weight, tenant_oldest, tenant))
