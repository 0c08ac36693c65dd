"""Claim requests from the ledger, in the order that the scheduling policy chooses."""

import math
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from queue_service.consumers.periodic import POLL_SECONDS
from queue_service.ledger.db.database import GROUP_BYTES, Database
from queue_service.ledger.queue import candidates, claims, flows
from queue_service.ledger.queue.claims import Claim, Quota
from queue_service.ledger.queue.leases import LeaseHolder
from queue_service.ledger.stats import queue_stats
from queue_service.scheduling import prefixes
from queue_service.scheduling.adapters import AdapterTurns
from queue_service.scheduling.cache_model import NO_MATCH, Match
from queue_service.scheduling.fair import FairScheduler
from queue_service.scheduling.flow import Flow, Share
from queue_service.scheduling.memory import MemoryBudget
from queue_service.scheduling.prefix_order import Candidate, PrefixOrder
from queue_service.settings.service import WorkerSettings

_REFRESH_SECONDS = 0.9 * POLL_SECONDS
"""All flows are read this often. In between, only unknown ones that a notification names are."""
_MAX_NOTIFIED = 1000
_REMEMBERED_FLOWS = 1000
_MAX_BYTES = WorkerSettings().max_bytes
_MAX_MISSES, _MISSED_SECONDS = 4, 0.05
"""After this many claims in a row found no chosen request, a flow is left alone for this long."""

_BYTES_PER_TOKEN = 4
_MAX_PROMPT_TOKENS, _MAX_MEDIA_TOKENS = 1 << 18, 1 << 15


class Room(NamedTuple):
    """The limits on a claim, other than its count."""

    prefill: Callable[[Share, list[float], bool], float] = lambda *_: math.inf
    """Returns the uncached bytes that a share may add to those that it has just claimed, given
    whether it has a backlog."""
    load: float = 0
    only: Share | None = None
    any_tenant: bool = False


NO_LIMITS = Room()


class Claimant:
    """Connects one replica's scheduling policy to the ledger."""

    def __init__(
        self,
        database: Database,
        holder: LeaseHolder,
        max_bytes: int = _MAX_BYTES,
        adapters: AdapterTurns | None = None,
    ) -> None:
        self._adapters = adapters or AdapterTurns((), 0)
        self._out_of_turn: dict[int, Flow] = {}
        """The flows whose adapters wait for a turn."""
        self.scheduler = FairScheduler()
        self.order = PrefixOrder()
        self.waits_for_prefill = False
        self._memory = MemoryBudget(max_bytes)
        self._database = database
        self._holder = holder
        self._offered: dict[int, Flow] = {}
        self._remembered: OrderedDict[int, Flow] = OrderedDict()
        self._deferred: dict[int, tuple[float, Flow]] = {}
        self._notified: set[int] = set()
        self._matches: dict[int, Match] = {}
        self._misses = Counter[int]()
        self._refreshed_at = -math.inf
        self._rate: float | None = None

    @property
    def deferred_until(self) -> float:
        """When a request that was left to other replicas may be claimed."""
        return min((until for until, _ in self._deferred.values()), default=math.inf)

    def notice(self, flow: int | None = None) -> None:
        """Note that a flow has new work, or that any flow may have."""
        if flow is None:
            self._refreshed_at = -math.inf
        else:
            self._notified.add(flow)
        if len(self._notified) > _MAX_NOTIFIED:
            self._notified.clear()
            self.notice()

    async def claim(self, count: int, room: Room = NO_LIMITS) -> list[Claim]:
        """Claim up to `count` requests: fewer if no more fit in memory, or at `GROUP_BYTES`."""
        taken: list[Claim] = []
        self.waits_for_prefill = False
        try:
            await self.refresh()
            while not (fills_a_group(taken) or self.waits_for_prefill):
                self._offer(f for f in self._memory.reserved() if f.id not in self._offered)
                plan = self.scheduler.plan(
                    count - len(taken), room.only, any_tenant=room.any_tenant
                )
                if not plan:
                    break
                by_prefix = Counter({f: n for f, n in plan.items() if self._offered[f].by_prefix})
                if in_order := plan - by_prefix:
                    await self._take_first(in_order, taken)
                if by_prefix and not fills_a_group(taken):
                    await self._take_chosen(await self._choose(by_prefix, room, taken), taken)
        except BaseException:
            # The next heartbeat hands these back.
            for claim in taken:
                self.scheduler.waive_prompt(claim.token)
                self.close(claim.token)
            self.notice()
            raise
        return taken

    def match_of(self, token: int) -> Match:
        """Return what the engine had cached of a request when it was claimed."""
        return self._matches.get(token, NO_MATCH)

    def close(self, token: int) -> None:
        """Release a claim's share and memory, once the replica no longer holds it."""
        self.scheduler.close(token)
        self._memory.remove(token)
        self._adapters.end(token)
        self._matches.pop(token, None)

    async def refresh(self) -> None:
        """Tell the scheduler which flows have work."""
        await self._read_flows()
        if self._out_of_turn or len(self._adapters.allowed) > 1:
            self._give_turns()

    def _give_turns(self) -> None:
        deferred = (flow for _, flow in self._deferred.values())
        waiting = [*self._offered.values(), *self._out_of_turn.values(), *deferred]
        waiting += self._memory.waiting
        wanted = {flow.adapter: flow.priority for flow in sorted(waiting, key=lambda f: f.priority)}
        self._adapters.update(wanted, time.monotonic())
        ended = [
            flow for flow in self._offered.values() if flow.adapter not in self._adapters.allowed
        ]
        for flow in ended:
            self._withdraw(flow.id)
        held, self._out_of_turn = self._out_of_turn.values(), {}
        self._offer([*ended, *held])

    async def _read_flows(self) -> None:
        notified, self._notified, now = self._notified, set(), time.monotonic()
        if now - self._refreshed_at >= _REFRESH_SECONDS:
            self._refreshed_at = now
            await self._refresh_all()
            return
        self._offer([flow for until, flow in self._deferred.values() if until <= now])
        for flow_id in notified:
            self.order.notice(flow_id)
        if new := notified - self._offered.keys():
            self._offer(self._remembered[f] for f in new if f in self._remembered)
            if unknown := new - self._offered.keys() - self._out_of_turn.keys():
                found = await flows.ready_flows(self._database, self._holder.model, unknown)
                self._offer(found)
                if any(flow.due is not None for flow in found):
                    self.scheduler.check_deadlines(self._rate)

    async def _refresh_all(self) -> None:
        found = await flows.ready_flows(self._database, self._holder.model)
        if len(found) > 1 and any(flow.due is not None for flow in found):
            stats, replicas = await queue_stats.read(self._database, self._holder.model)
            self._rate = (stats.speed.value or 0) * replicas if stats.has_speed else None
        ids = {flow.id for flow in found}
        for flow_id in self._offered.keys() - ids:
            self._withdraw(flow_id)
        self._memory.keep_waiting(ids)
        self.order.keep_flows(ids)
        self._deferred.clear()
        self._out_of_turn.clear()
        self._misses.clear()
        self._offer(found)
        self.scheduler.check_deadlines(self._rate)
        self.scheduler.drop_idle()

    async def _take_first(self, plan: Counter[int], group: list[Claim]) -> None:
        taken, too_large = await self._take(plan, group)
        if not fills_a_group(group):
            short = plan - Counter(claim.flow for claim in taken)
            for flow_id in short.keys() - too_large:
                self._memory.stop_waiting(flow_id)
                self._withdraw(flow_id)

    async def _choose(self, plan: Counter[int], room: Room, taken: list[Claim]) -> list[Candidate]:
        unread: dict[Share, list[float]] = defaultdict(list)
        for claim in taken:
            if claim.path:
                cached = self.match_of(claim.token).cached
                unread[claim.share].append(prefixes.size_of(claim.path) - cached)
        shares = {self._offered[flow_id].share for flow_id in plan}
        long = {self._offered[f].share for f in plan if self.order.has_backlog(f)}
        prefill = {share: room.prefill(share, unread[share], share in long) for share in shares}
        self.waits_for_prefill = min(prefill.values()) <= 0
        allowed = [flow for flow in map(self._offered.__getitem__, plan) if prefill[flow.share] > 0]
        await self._read_candidates(allowed, plan)
        chosen, now = [], time.monotonic()
        for flow in allowed:
            limits = {"prefill": prefill[flow.share], "load": room.load, "now": now}
            if its := self.order.choose(flow, plan[flow.id], **limits):
                chosen += its
            else:
                self._defer(flow, self.order.ready_at(flow.id))
        return chosen

    async def _read_candidates(self, allowed: list[Flow], plan: Counter[int]) -> None:
        if allowed and (lookups := self.order.lookups()):
            relatives = await candidates.relatives(self._database, lookups)
            self.order.add_relatives(relatives, time.monotonic())
        asked = [self.order.query(flow, plan[flow.id], time.monotonic()) for flow in allowed]
        if queries := [query for query in asked if query]:
            for flow_id, found in (await candidates.windows(self._database, queries)).items():
                self.order.set_window(flow_id, found, time.monotonic())

    async def _take_chosen(self, chosen: list[Candidate], group: list[Claim]) -> None:
        if not chosen:
            return
        plan = Counter(row.flow for row in chosen)
        taken, too_large = await self._take(plan, group, chosen)
        now, seqs = time.monotonic(), {claim.seq for claim in taken}
        for claim in taken:
            self._matches[claim.token] = self.order.start(claim.flow, claim.seq, claim.path, now)
            del self._misses[claim.flow]
        if not fills_a_group(group):
            for row in chosen:
                if row.seq not in seqs and row.flow not in too_large:
                    self.order.miss(row)
            for flow_id in plan.keys() - {claim.flow for claim in taken} - too_large:
                self._misses[flow_id] += 1
                if self._misses[flow_id] >= _MAX_MISSES:
                    self._defer(self._offered[flow_id], now + _MISSED_SECONDS)

    async def _take(
        self, plan: Counter[int], group: list[Claim], chosen: Iterable[Candidate] = ()
    ) -> tuple[list[Claim], set[int]]:
        """Add to `group`. Return the new claims, and the flows that now wait for memory."""
        memory, offered = self._memory, self._offered
        reserved = {flow.id: size for flow, size in memory.reserved().items()}
        quotas = [Quota(f, offered[f].head, count, reserved.get(f, 0)) for f, count in plan.items()]
        seqs = [(row.flow, row.seq) for row in chosen]
        left = GROUP_BYTES - sum(len(claim.body) for claim in group)
        limits = {"spare": memory.spare, "limit": memory.limit, "max_bytes": left}
        taken, heads, too_large = await claims.take(
            self._database, self._holder, quotas, seqs, **limits
        )
        group += taken
        # This may skip a row that another replica locked and left. The next full read finds it.
        for flow_id, head in heads.items():
            offered[flow_id] = replace(offered[flow_id], head=head)
        for claim in taken:
            self.scheduler.open(claim.token, claim.flow, _prompt_tokens(claim.body))
            memory.add(claim)
            self._adapters.start(claim.token, claim.adapter)
        for flow_id, size in too_large.items():
            memory.wait(offered[flow_id], size)
            self._withdraw(flow_id)
        return taken, set(too_large)

    def _offer(self, found: Iterable[Flow]) -> None:
        new = {}
        for flow in found:
            self._deferred.pop(flow.id, None)
            if flow.adapter in self._adapters.allowed:
                new[flow.id] = flow
            else:
                self._memory.stop_waiting(flow.id)
                self._out_of_turn[flow.id] = flow
        if new:
            self._offered |= new
            self.scheduler.offer(new.values())

    def _defer(self, flow: Flow, until: float | None) -> None:
        self._memory.stop_waiting(flow.id)
        self._withdraw(flow.id)
        if until is not None:
            self._deferred[flow.id] = until, flow

    def _withdraw(self, flow_id: int) -> None:
        """Stop offering a flow. If it is notified again, it is claimed without being read first."""
        flow = self._offered.pop(flow_id)
        self._remembered.pop(flow_id, None)
        if flow.due is None:
            self._remembered[flow_id] = flow
            if len(self._remembered) > _REMEMBERED_FLOWS:
                self._remembered.popitem(last=False)
        self.scheduler.withdraw(flow_id)


def fills_a_group(taken: list[Claim]) -> bool:
    return sum(len(claim.body) for claim in taken) >= GROUP_BYTES


def _prompt_tokens(body: bytes) -> int:
    """Estimate from the size. The bytes of images and sound say little about their tokens."""
    tokens = len(body) // _BYTES_PER_TOKEN
    has_media = tokens > _MAX_MEDIA_TOKENS and (b";base64," in body or b'"input_audio"' in body)
    return min(tokens, _MAX_MEDIA_TOKENS if has_media else _MAX_PROMPT_TOKENS)
