"""Predict a queued request's position and start time under `scheduling.fair`.

The model treats work as a fluid of tokens. By any moment, a priority has received what the higher
ones left of the fleet's output. Its tenants have split that by weight, and each tenant's flows
evenly, and none has taken more than its backlog plus its steady arrivals. A request starts once its
flow has received the tokens of the requests ahead of it. Flows whose deadlines are at risk receive
theirs first. Reordering by prefix is not modelled.

That split is computed on demand at fixed grid points, and a request is interpolated between two of
them. So a thousand requests among a thousand flows cost little more than one.

A fluid model has no order within a round, so the first turns are also simulated one by one.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from queue_service.scheduling import deadlines

_SIMULATED_TURNS = 1000
_DOUBLINGS, _POINTS_PER_DOUBLING = 64, 256
_TOLERANCE = 0.004
"""Grid points this close to a straight line, relative to their value, need none between them."""
_LEAST_SPARE = 0.05
"""Where higher priorities leave less of the fleet than this, an ETA would be mostly noise."""


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class FlowLoad:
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
    due: float | None = None
    """The seconds until its first request, or its batch, expires."""


@dataclass(frozen=True, slots=True)
class _GridPoint:
    """The state of one priority after it has received `tokens`."""

    tokens: float
    allowances: dict[str | FlowLoad, float]
    """The most tokens that each flow at risk has received, and any other flow of each tenant."""
    started: float
    """How many of the requests that are queued now have started."""

    def allowance_of(self, flow: FlowLoad) -> float:
        return self.allowances[flow if flow in self.allowances else flow.tenant]

    def started_of(self, flow: FlowLoad) -> float:
        return min(self.allowance_of(flow) / flow.size, flow.backlog)


_Measure = Callable[[_GridPoint], float]


class Forecast:
    """Predicts positions and ETAs from one snapshot of a model's flows."""

    def __init__(self, flows: Sequence[FlowLoad], rate: float | None) -> None:
        """`rate` is the fleet's tokens per second, if known."""
        self._flows = flows
        self._rate = rate
        self._levels: dict[int, _PriorityForecast] = {}

    def place(self, flow: FlowLoad, ahead: int, delay: float = 0) -> tuple[int, float | None]:
        """Return the position and ETA of a request that can't start for `delay` seconds."""
        if flow.priority not in self._levels:
            self._levels[flow.priority] = _PriorityForecast(self._flows, flow.priority, self._rate)
        return self._levels[flow.priority].place(flow, ahead, delay)


class _PriorityForecast:
    """The flows of one priority."""

    def __init__(self, flows: Sequence[FlowLoad], priority: int, rate: float | None) -> None:
        higher = [flow for flow in flows if flow.priority > priority]
        self._higher_requests = sum(flow.backlog for flow in higher)
        self._higher_tokens = sum(flow.backlog * flow.size for flow in higher)
        spare = (rate or 0) - sum(flow.arrivals * flow.size for flow in higher)
        self._spare = spare if rate and spare > _LEAST_SPARE * rate else None
        self._tenants: dict[str, list[FlowLoad]] = defaultdict(list)
        for flow in flows:
            if flow.priority == priority:
                self._tenants[flow.tenant].append(flow)
        self._at_risk = _at_risk(list(self._tenants.values()), rate)
        self._points: dict[int, _GridPoint] = {}
        self._turns = _simulate(list(self._tenants.values()))
        self._simulated: dict[tuple[FlowLoad, int], int] = {}
        self._to_simulate = self._turns_to_simulate()

    def place(self, flow: FlowLoad, ahead: int, delay: float) -> tuple[int, float | None]:
        if (before := self._turn_of(flow, ahead)) is None:
            before, tokens = self._by_fluid_model(flow, ahead)
        else:
            tokens = self._tokens_for(before + 0.5)
        if (seconds := self._seconds(tokens)) is not None and seconds < delay:
            seconds, before = delay, max(before, self._started_within(delay))
        return 1 + self._higher_requests + before, seconds

    def _turns_to_simulate(self) -> int:
        waiting = sum(flow.backlog > 0 for its in self._tenants.values() for flow in its)
        if waiting < 2 or self._at_risk:
            return 0
        # The simulation ignores arrivals, which take turns from a sibling flow's backlog.
        is_mixed = any(len(its) > 1 and f.arrivals for its in self._tenants.values() for f in its)
        return waiting if is_mixed and self._spare else waiting + _SIMULATED_TURNS

    def _turn_of(self, flow: FlowLoad, ahead: int) -> int | None:
        if ahead < min(flow.backlog, self._to_simulate) and (flow, ahead) not in self._simulated:
            for turn in islice(self._turns, self._to_simulate - len(self._simulated)):
                self._simulated[turn] = len(self._simulated)
                if turn == (flow, ahead):
                    break
        return self._simulated.get((flow, ahead))

    def _by_fluid_model(self, flow: FlowLoad, ahead: int) -> tuple[int, float]:
        """Return how many requests and tokens go before this one, by the fluid model."""
        needed = (ahead + 0.5) * flow.size
        low, high, part = self._find(lambda point: point.allowance_of(flow), needed, flow)
        others = _between(*(r.started - r.started_of(flow) for r in (low, high)), part=part)
        least = self._to_simulate if ahead < flow.backlog else 0
        return max(ahead + round(others), least), _between(low.tokens, high.tokens, part=part)

    def _tokens_for(self, started: float) -> float:
        low, high, part = self._find(lambda point: point.started, started)
        return _between(low.tokens, high.tokens, part=part)

    def _started_within(self, seconds: float) -> int:
        tokens = seconds * (self._spare or 0) - self._higher_tokens
        low, high, part = self._find(lambda point: point.tokens, tokens)
        return round(_between(low.started, high.started, part=part))

    def _seconds(self, tokens: float) -> float | None:
        return None if self._spare is None else (self._higher_tokens + tokens) / self._spare

    def _find(
        self, measure: _Measure, goal: float, flow: FlowLoad | None = None
    ) -> tuple[_GridPoint, _GridPoint, float]:
        """Return the points around where `measure` reaches `goal`, and the fraction between."""
        measures = [measure, lambda point: point.started]
        if flow and flow in self._at_risk.get(flow.tenant, ()):
            measures.append(lambda point: point.started_of(flow))
        index, step, is_straight = 0, _DOUBLINGS * _POINTS_PER_DOUBLING, False
        while step > 1 and not is_straight:
            step //= 2
            low, middle, high = (self._point(index + n * step) for n in range(3))
            is_straight = step < _POINTS_PER_DOUBLING and _is_straight(low, middle, high, measures)
            index += step if measure(middle) < goal else 0
        low, high = self._point(index), self._point(index + step)
        return low, high, (goal - measure(low)) / ((measure(high) - measure(low)) or 1)

    def _point(self, index: int) -> _GridPoint:
        if index not in self._points:
            self._points[index] = self._split(2 ** (index / _POINTS_PER_DOUBLING) - 1)
        return self._points[index]

    def _split(self, tokens: float) -> _GridPoint:
        seconds = self._seconds(tokens) or 0
        wants = {
            name: [(flow.backlog + flow.arrivals * seconds) * flow.size for flow in its]
            for name, its in self._tenants.items()
        }
        weights = {name: its[0].weight for name, its in self._tenants.items()}
        share, surplus = _fill(tokens, [(sum(wants[name]), weights[name]) for name in wants])
        allowances: dict[str | FlowLoad, float] = {}
        started = 0.0
        for name, its in self._tenants.items():
            allowed = share * weights[name] + surplus
            rest = dict(zip(its, wants[name], strict=True))
            if first := self._at_risk.get(name):
                due = [rest.pop(flow) for flow in first]
                kept = min(allowed * deadlines.SHARE_OF_THE_REST, sum(rest.values()))
                left = allowed - kept
                for flow, want in zip(first, due, strict=True):
                    allowances[flow], left = max(left, 0), left - want
                    started += min(allowances[flow] / flow.size, flow.backlog)
                allowed = kept + max(left, 0)
            if len(rest) > 1:
                allowed = sum(_fill(allowed, [(want, 1) for want in rest.values()]))
            allowances[name] = allowed
            started += sum(min(allowed / flow.size, flow.backlog) for flow in rest)
        return _GridPoint(tokens, allowances, started)


def _at_risk(tenants: list[list[FlowLoad]], rate: float | None) -> dict[str, list[FlowLoad]]:
    """Return the flows that go before others of their tenant."""
    weights = sum(its[0].weight for its in tenants if any(flow.backlog for flow in its))
    found = {}
    for its in tenants:
        due = [(f, f.due, f.backlog * f.size) for f in its if f.due is not None and f.backlog]
        if due and len(its) > 1:
            found[its[0].tenant] = deadlines.at_risk(due, rate and rate * its[0].weight / weights)
    return {tenant: flows for tenant, flows in found.items() if flows}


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


def _is_straight(
    low: _GridPoint, middle: _GridPoint, high: _GridPoint, measures: list[_Measure]
) -> bool:
    part = (middle.tokens - low.tokens) / (high.tokens - low.tokens)
    return all(
        abs(_between(read(low), read(high), part=part) - read(middle)) <= _TOLERANCE * read(middle)
        for read in measures
    )


def _between(low: float, high: float, *, part: float) -> float:
    return low + (high - low) * part


def _simulate(tenants: list[list[FlowLoad]]) -> Iterator[tuple[FlowLoad, int]]:
    """Yield each queued request as its flow and its index there, in scheduling order."""
    heaps = [
        sorted((0.0, flow.oldest, index, 0) for index, flow in enumerate(its) if flow.backlog)
        for its in tenants
    ]
    waiting = sorted((0.0, heap[0][1], index) for index, heap in enumerate(heaps) if heap)
    while waiting:
        tenant_used, tenant_oldest, tenant = heapq.heappop(waiting)
        used, oldest, index, number = heapq.heappop(heaps[tenant])
        flow = tenants[tenant][index]
        yield flow, number
        if number + 1 < flow.backlog:
            heapq.heappush(heaps[tenant], (used + flow.size, oldest, index, number + 1))
        if heaps[tenant]:
            heapq.heappush(waiting, (tenant_used + flow.size / flow.weight, tenant_oldest, tenant))
