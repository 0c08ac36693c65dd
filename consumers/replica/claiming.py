"""A replica's claiming and lease renewal. `ledger.queue.claims` explains the protocol."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

from queue_service.consumers.periodic import POLL_SECONDS, Wakeup, repeat, retry
from queue_service.ledger.db.database import GROUP_BYTES, Database
from queue_service.ledger.queue import claims, flows
from queue_service.ledger.queue.claims import Claim, LeaseHolder, Quota, ReplicaState
from queue_service.scheduling.fair import FairScheduler
from queue_service.scheduling.flow import Flow
from queue_service.scheduling.memory import MemoryBudget
from queue_service.settings.service import WorkerSettings

_REFRESH_SECONDS = 0.9 * POLL_SECONDS
"""All flows are read this often. In between, only those that a notification names are."""
_MAX_NOTIFIED = 1000
_MAX_BYTES = WorkerSettings().max_bytes

_HEARTBEATS_PER_LEASE = 5


class Lease:
    """A replica's lease and its claims. Each heartbeat reconciles them with the ledger."""

    def __init__(
        self,
        database: Database,
        holder: LeaseHolder,
        rules: WorkerSettings,
        on_heartbeat: Callable[[list[Claim]], None],
    ) -> None:
        """`on_heartbeat` gets the claims that the ledger has taken away, after each heartbeat."""
        self.holder = holder
        self.held: dict[int, Claim] = {}
        self.has_begun = False
        self.claimant = Claimant(database, holder, rules.max_bytes)
        self._database = database
        self._seconds = rules.lease
        self._on_heartbeat = on_heartbeat
        self._wakeup = Wakeup()
        # A heartbeat during a claim would hand back the requests that are being claimed.
        self._turn = asyncio.Lock()

    async def keep(self) -> None:
        await retry("heartbeat", lambda: claims.supersede(self._database, self.holder))
        await repeat(
            "heartbeat", self.heartbeat, self._seconds / _HEARTBEATS_PER_LEASE, self._wakeup
        )

    async def claim(self, count: int) -> list[Claim]:
        async with self._turn:
            taken = await self.claimant.claim(count)
            self.held.update((claim.token, claim) for claim in taken)
        return taken

    def forget(self, settled: Iterable[Claim]) -> None:
        for claim in settled:
            self.held.pop(claim.token, None)
            self.claimant.close(claim.token)

    def hand_back(self, unwanted: Iterable[Claim]) -> None:
        """Return claims to the queue at their old rank, with no attempt counted."""
        self.forget(unwanted)
        self.refresh()

    def refresh(self) -> None:
        """Send the next heartbeat now."""
        self._wakeup.wake()

    def report(self, state: ReplicaState, error: str | None = None) -> None:
        if self.holder.state != "draining":
            self.holder.state, self.holder.error = state, error
            self._wakeup.wake()

    async def end(self) -> None:
        await claims.resign(self._database, self.holder)

    async def heartbeat(self) -> None:
        await claims.renew(self._database, self.holder, self._seconds)
        self.has_begun = True
        # Claiming continues during this read, which is slow if vacuum has long been blocked.
        before = list(self.held)
        held_tokens = await claims.held_tokens(self._database, self.holder)
        async with self._turn:
            unheld = {token: seq for token, seq in held_tokens.items() if token not in self.held}
        await claims.hand_back(self._database, unheld)
        lost = [self.held[t] for t in before if t in self.held and t not in held_tokens]
        self.forget(lost)
        # Without a lease, every flow looked empty.
        self.claimant.notice()
        self._on_heartbeat(lost)


class Claimant:
    """Claims requests in the scheduler's order, within the replica's memory budget."""

    def __init__(
        self, database: Database, holder: LeaseHolder, max_bytes: int = _MAX_BYTES
    ) -> None:
        self.scheduler = FairScheduler()
        self._memory = MemoryBudget(max_bytes)
        self._database = database
        self._holder = holder
        self._offered: dict[int, Flow] = {}
        self._heads: dict[int, int] = {}
        self._notified: set[int] = set()
        self._refreshed_at = -math.inf

    def notice(self, flow: int | None = None) -> None:
        """Note that a flow has new work, or that any flow may have."""
        if flow is None:
            self._refreshed_at = -math.inf
        else:
            self._notified.add(flow)
        if len(self._notified) > _MAX_NOTIFIED:
            self._notified.clear()
            self.notice()

    async def claim(self, count: int) -> list[Claim]:
        """Claim up to `count` requests: fewer if no more fit in memory, or at `GROUP_BYTES`."""
        taken: list[Claim] = []
        try:
            await self._refresh_flows()
            while not fills_a_group(taken):
                reserved = self._memory.reserved()
                if has_room := [flow for flow in reserved if flow.id not in self._heads]:
                    self._offer(has_room)
                if not (plan := self.scheduler.plan(count - len(taken))):
                    break
                taken += await self._take(plan, {flow.id: size for flow, size in reserved.items()})
        except BaseException:
            # The next heartbeat hands these back.
            for claim in taken:
                self.close(claim.token)
            self.notice()
            raise
        return taken

    def close(self, token: int) -> None:
        """Release a claim's share and memory, once the replica no longer holds it."""
        self.scheduler.close(token)
        self._memory.remove(token)

    async def _refresh_flows(self) -> None:
        unknown, self._notified = self._notified - self._heads.keys(), set()
        if time.monotonic() - self._refreshed_at >= _REFRESH_SECONDS:
            self._refreshed_at = time.monotonic()
            found = await flows.ready_flows(self._database, self._holder.model)
            for flow_id in self._heads.keys() - {flow.id for flow in found}:
                self._withdraw(flow_id)
            self._memory.keep_waiting(flow.id for flow in found)
            self._offer(found)
            self.scheduler.drop_idle()
        elif unknown:
            self._offer(await flows.ready_flows(self._database, self._holder.model, unknown))

    async def _take(self, plan: Counter[int], reserved: dict[int, int]) -> list[Claim]:
        memory = self._memory
        quotas = [Quota(f, self._heads[f], count, reserved.get(f, 0)) for f, count in plan.items()]
        taken, heads, too_large = await claims.take(
            self._database, self._holder, quotas, spare=memory.spare, limit=memory.limit
        )
        # This may skip a row that another replica locked and left. The next full read finds it.
        self._heads |= heads
        for claim in taken:
            self.scheduler.open(claim.token, claim.flow, len(claim.body))
            memory.add(claim)
        for flow_id, size in too_large.items():
            memory.wait(replace(self._offered[flow_id], head=self._heads[flow_id]), size)
            self._withdraw(flow_id)
        if not fills_a_group(taken):
            short = plan - Counter(claim.flow for claim in taken)
            for flow_id in short.keys() - too_large.keys():
                memory.stop_waiting(flow_id)
                self._withdraw(flow_id)
        return taken

    def _offer(self, found: list[Flow]) -> None:
        self._offered |= {flow.id: flow for flow in found}
        self._heads |= {flow.id: flow.head for flow in found}
        self.scheduler.offer(found)

    def _withdraw(self, flow_id: int) -> None:
        del self._heads[flow_id], self._offered[flow_id]
        self.scheduler.withdraw(flow_id)


def fills_a_group(taken: list[Claim]) -> bool:
    return sum(len(claim.body) for claim in taken) >= GROUP_BYTES
