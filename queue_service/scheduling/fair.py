"""Fair scheduling on one replica: by priority, then by tokens used per unit of weight.

Each tenant has a count of the tokens that it has used here, divided by its weight, and the lowest
count goes next. Within a tenant, its flows are ordered in the same way, unless `deadlines` puts
some first. A request is charged its flow's average size when it is claimed, more as it outgrows
that, and its real usage at the end. So shares hold whatever the lengths of the answers, and
unclaimed requests cost nothing. One that is cut short pays for its prompt and its output so far.

Counts are compared only among accounts that have work waiting. One that returns from idleness
starts no lower than the lowest of them, so idleness earns no credit. When none is waiting, all
counts reset, so using an idle engine leaves no debt. Both rules exclude charges that are still
estimates, or a refund would become credit against a newcomer.

Each replica is fair by itself, which makes the fleet fair with no shared state to recover.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from queue_service.scheduling import deadlines
from queue_service.scheduling.flow import Flow, Share

_FIRST_ESTIMATE = 256
"""The estimated tokens of a request in a flow where none has ended yet."""
_AVERAGE_WINDOW = 32
"""About how many recent requests a flow's average size covers."""
LEAST_TOKENS = 16
"""The least that a request is charged. Otherwise a failing backlog would get every turn."""


@dataclass(slots=True, eq=False, kw_only=True)
class _Account:
    """The token usage of a tenant or a flow."""

    used: float = 0
    estimated: float = 0
    """The part of `used` that is estimated: what running requests were charged when claimed."""
    last_turn: int = 0
    oldest: int = 0
    running: int = 0

    def sort_key(self) -> tuple[float, int, int]:
        return self.used, self.last_turn, self.oldest


A = TypeVar("A", bound=_Account)


class _Group(Generic[A]):
    """Accounts that compete with each other: one priority's tenants, or one tenant's flows."""

    def __init__(self) -> None:
        self.members: set[A] = set()
        self.waiting: set[A] = set()

    def join(self, accounts: Iterable[A]) -> None:
        if not (joining := set(accounts) - self.waiting):
            return
        self.members |= joining
        if self.waiting:
            lowest = self.lowest()
            for account in joining:
                account.used = max(account.used, lowest + account.estimated)
        else:
            for account in self.members:
                account.used = account.estimated
        self.waiting |= joining

    def lowest(self, default: float = 0) -> float:
        return min((account.used - account.estimated for account in self.waiting), default=default)

    def next(self) -> A:
        return min(self.waiting, key=_Account.sort_key)


@dataclass(slots=True, eq=False, kw_only=True)
class _Tenant(_Account):
    share: Share
    weight: float = 1
    flows: "_Group[_Flow]" = field(default_factory=_Group)
    at_risk: "list[_Flow]" = field(default_factory=list)
    owed_to_deadlines: float | None = None
    """The tokens that `at_risk` gets before another flow has a turn."""

    def next_flow(self) -> "_Flow":
        if (first := self._first_at_risk()) is None:
            return self.flows.next()
        is_paid = self.owed_to_deadlines is not None and self.owed_to_deadlines <= 0
        rest = self.flows.waiting.difference(self.at_risk) if is_paid else None
        return min(rest, key=_Account.sort_key) if rest else first

    def count_turn(self, flow: "_Flow", tokens: float) -> None:
        """Keep the other flows to their share while some are at risk."""
        owed, ratio = self.owed_to_deadlines, 1 / deadlines.SHARE_OF_THE_REST - 1
        if self._first_at_risk() is None:
            self.owed_to_deadlines = None
        elif flow in self.at_risk:
            self.owed_to_deadlines = max((ratio * tokens if owed is None else owed) - tokens, 0)
        else:
            self.owed_to_deadlines = (owed or 0) + ratio * tokens

    def _first_at_risk(self) -> "_Flow | None":
        waiting = self.flows.waiting
        return next((f for f in self.at_risk if f in waiting), None) if self.at_risk else None


@dataclass(slots=True, eq=False, kw_only=True)
class _Flow(_Account):
    id: int
    tenant: _Tenant
    average: float = _FIRST_ESTIMATE
    ended: int = 0
    due: float | None = None
    backlog: int = 0

    def charge(self, tokens: float) -> None:
        self.used += tokens
        self.tenant.used += tokens / self.tenant.weight

    def estimate(self, tokens: float) -> None:
        self.estimated += tokens
        self.tenant.estimated += tokens / self.tenant.weight


@dataclass(slots=True)
class _Charge:
    """What one running claim has been charged."""

    flow: _Flow
    estimate: float
    charged: float
    prompt: int
    generated: int = 0


class FairScheduler:
    """Chooses the flows that a replica claims from, and accounts for their tokens."""

    def __init__(self) -> None:
        self._levels: dict[int, _Group[_Tenant]] = defaultdict(_Group)
        self._tenants: dict[Share, _Tenant] = {}
        self._flows: dict[int, _Flow] = {}
        self._charges: dict[int, _Charge] = {}
        self._turns = 0

    def offer(self, flows: Iterable[Flow]) -> None:
        """Add flows that have work to claim."""
        offered: dict[_Tenant, list[_Flow]] = defaultdict(list)
        for found in flows:
            flow = self._account_of(found)
            offered[flow.tenant].append(flow)
        by_level: dict[int, list[_Tenant]] = defaultdict(list)
        for tenant, its in offered.items():
            tenant.flows.join(its)
            tenant.oldest = min(flow.oldest for flow in its)
            by_level[tenant.share.priority].append(tenant)
        for priority, tenants in by_level.items():
            self._levels[priority].join(tenants)

    def withdraw(self, flow_id: int) -> None:
        """Remove a flow that has no work to claim now."""
        flow = self._flows[flow_id]
        flow.tenant.flows.waiting.discard(flow)
        if not flow.tenant.flows.waiting:
            self._levels[flow.tenant.share.priority].waiting.discard(flow.tenant)

    def check_deadlines(self, rate: float | None) -> None:
        """Find the waiting flows that must go first. `rate` is the fleet's tokens per second."""
        for tenants in self._levels.values():
            weights = sum(tenant.weight for tenant in tenants.waiting)
            for tenant in tenants.waiting:
                due = (
                    (flow, flow.due, flow.backlog * flow.average)
                    for flow in tenant.flows.waiting
                    if flow.due is not None
                )
                tenant.at_risk = deadlines.at_risk(due, rate and rate * tenant.weight / weights)

    def next_share(self) -> Share | None:
        """Return whose turn it is, if anyone has work."""
        levels = [priority for priority, tenants in self._levels.items() if tenants.waiting]
        return self._levels[max(levels)].next().share if levels else None

    def weight(self, share: Share) -> float:
        return self._tenants[share].weight if share in self._tenants else 1

    def turns_behind(self, share: Share, rival: Share) -> float:
        """Return how many more requests a tenant can start before it has used more than a rival."""
        own, other = self._tenants.get(share), self._tenants.get(rival)
        if own is None or other is None:
            return 0
        size = own.flows.next().average if own.flows.waiting else _FIRST_ESTIMATE
        return (other.used - own.used) * own.weight / size

    def plan(
        self, count: int, only: Share | None = None, *, any_tenant: bool = False
    ) -> Counter[int]:
        """Split `count` claims among the flows of the highest priority, in scheduling order.

        `only` limits them to one share, or with `any_tenant` to its priority.
        """
        if (first := only or self.next_share()) is None:
            return Counter()
        tenants, quotas = self._levels[first.priority], Counter[int]()
        sole = self._tenants.get(only) if only and not any_tenant else None
        if not tenants.waiting or (only and not any_tenant and sole not in tenants.waiting):
            return Counter()
        if count > 0 and len(tenants.waiting) == 1 == len(tenants.next().flows.waiting):
            return Counter({tenants.next().next_flow().id: count})
        before: dict[_Account, float] = {}
        owed: dict[_Tenant, float | None] = {}
        for _ in range(count):
            flow = (sole or tenants.next()).next_flow()
            before.setdefault(flow, flow.used)
            before.setdefault(flow.tenant, flow.tenant.used)
            owed.setdefault(flow.tenant, flow.tenant.owed_to_deadlines)
            flow.charge(flow.average)
            flow.tenant.count_turn(flow, flow.average)
            quotas[flow.id] += 1
        for account, used in before.items():
            account.used = used
        for tenant, tokens in owed.items():
            tenant.owed_to_deadlines = tokens
        return quotas

    def open(self, token: int, flow_id: int, prompt: int) -> None:
        """Start to charge for a claim, whose prompt has about `prompt` tokens."""
        flow = self._flows[flow_id]
        estimate = max(flow.average, prompt)
        self._charges[token] = _Charge(flow, estimate=estimate, charged=estimate, prompt=prompt)
        flow.charge(estimate)
        flow.estimate(estimate)
        flow.tenant.count_turn(flow, estimate)
        self._turns += 1
        for account in (flow, flow.tenant):
            account.last_turn = self._turns
            account.running += 1

    def add(self, token: int, generated: int, prompt: int | None = None) -> None:
        """Count a claim's new tokens, and charge those beyond its estimate."""
        if charge := self._charges.get(token):
            charge.generated += generated
            charge.prompt = prompt or charge.prompt
            if (excess := charge.prompt + charge.generated - charge.charged) > 0:
                charge.flow.charge(excess)
                charge.charged += excess

    def waive_prompt(self, token: int) -> None:
        """Don't charge for a prompt that the engine has not read."""
        if (charge := self._charges.get(token)) and not charge.generated:
            charge.prompt = 0

    def close(self, token: int, usage: int | None = None) -> int:
        """Charge a claim's final usage, and return it. Without the engine's count, estimate it."""
        if (charge := self._charges.pop(token, None)) is None:
            return usage or 0
        flow = charge.flow
        tokens = usage or max(charge.prompt + charge.generated, LEAST_TOKENS)
        flow.charge(tokens - charge.charged)
        flow.estimate(-charge.estimate)
        for account in (flow, flow.tenant):
            account.running -= 1
            if not account.running:
                account.estimated = 0  # A change of weight leaves a remainder.
        if usage:
            flow.ended += 1
            flow.average += (usage - flow.average) / min(flow.ended, _AVERAGE_WINDOW)
        return tokens

    def drop_idle(self) -> None:
        """Delete idle accounts that have used no more than the waiting ones."""
        lowest = {
            priority: tenants.lowest(default=math.inf) for priority, tenants in self._levels.items()
        }
        for share, tenant in list(self._tenants.items()):
            is_idle = not (tenant.flows.waiting or tenant.running)
            is_gone = is_idle and tenant.used <= lowest[share.priority]
            self._drop_flows(tenant, are_all_gone=is_gone)
            if is_gone:
                self._levels[share.priority].members.discard(self._tenants.pop(share))

    def _drop_flows(self, tenant: _Tenant, *, are_all_gone: bool) -> None:
        flows = tenant.flows
        lowest = flows.lowest(default=-math.inf)
        for flow in flows.members - flows.waiting:
            if are_all_gone or (not flow.running and flow.used <= lowest):
                flows.members.discard(self._flows.pop(flow.id))

    def _account_of(self, found: Flow) -> _Flow:
        if found.id not in self._flows:
            tenant = self._tenants.setdefault(found.share, _Tenant(share=found.share))
            self._flows[found.id] = _Flow(id=found.id, tenant=tenant)
        flow = self._flows[found.id]
        flow.oldest, flow.tenant.weight = found.oldest, found.weight
        flow.due, flow.backlog = found.due, found.backlog
        return flow
