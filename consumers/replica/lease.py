"""A replica's lease and its renewal. `ledger.queue.claims` explains the protocol."""

import asyncio
import time
from collections.abc import Callable, Iterable

from queue_service.consumers.periodic import Wakeup, repeat, retry
from queue_service.consumers.replica.claiming import Claimant, Room
from queue_service.ledger.db.database import Database
from queue_service.ledger.queue import claims, leases
from queue_service.ledger.queue.claims import Claim
from queue_service.ledger.queue.leases import LeaseHolder, ReplicaState
from queue_service.scheduling.adapters import AdapterTurns
from queue_service.settings.service import WorkerSettings

_HEARTBEATS_PER_LEASE = 5


class Lease:
    """A replica's lease and its claims. Each heartbeat reconciles them with the ledger."""

    def __init__(
        self,
        database: Database,
        holder: LeaseHolder,
        rules: WorkerSettings,
        on_heartbeat: Callable[[list[Claim]], None],
        adapters: AdapterTurns,
    ) -> None:
        """`on_heartbeat` gets the claims that the ledger has taken away, after each heartbeat."""
        self.holder = holder
        self.held: dict[int, Claim] = {}
        self.has_begun = False
        self.claimant = Claimant(database, holder, rules.max_bytes, adapters)
        self._database = database
        self._seconds = rules.lease
        self._on_heartbeat = on_heartbeat
        self._wakeup = Wakeup()
        # A heartbeat during a claim would hand back the requests that are being claimed.
        self._turn = asyncio.Lock()

    async def keep(self) -> None:
        """Renew and reconcile in separate tasks, so that a slow claim can't delay a renewal."""
        renewed, pause = Wakeup(), self._seconds / _HEARTBEATS_PER_LEASE

        async def renew() -> None:
            began = time.monotonic()
            await self._renew()
            renewed.wake()
            # A lease counts from the statement's start, so a slow commit has used much of it.
            if time.monotonic() - began > pause:
                self.refresh()

        await retry("heartbeat", lambda: leases.supersede(self._database, self.holder))
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(repeat("heartbeat", renew, pause, self._wakeup))
            while True:
                await renewed.wait()
                await retry("heartbeat", self._reconcile)

    async def claim(self, count: int, room: Room) -> list[Claim]:
        async with self._turn:
            taken = await self.claimant.claim(count, room)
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

    async def room_elsewhere(self) -> int:
        return await claims.room_elsewhere(self._database, self.holder)

    async def end(self) -> None:
        await claims.resign(self._database, self.holder)

    async def heartbeat(self) -> None:
        await self._renew()
        await self._reconcile()

    async def _renew(self) -> None:
        peers = await leases.renew(self._database, self.holder, self._seconds)
        self.claimant.order.keep_peers(peers)
        self.has_begun = True

    async def _reconcile(self) -> None:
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
