"""A replica's side of its lease. `ledger.claims` explains the protocol."""

import asyncio
from collections.abc import Callable, Iterable

from queue_service.consumers.claimant import Claimant
from queue_service.consumers.pacing import Alarm, keep_trying
from queue_service.ledger import claims
from queue_service.ledger.claims import Claim, Holder, ReplicaState
from queue_service.ledger.database import Database
from queue_service.settings.service import WorkerSettings

_BEATS_A_LEASE = 5


class Lease:
    def __init__(
        self,
        database: Database,
        holder: Holder,
        rules: WorkerSettings,
        on_beat: Callable[[list[Claim]], None],
    ) -> None:
        """`on_beat` gets the claims that the ledger has taken away, after each heartbeat."""
        self.holder = holder
        self.held: dict[int, Claim] = {}
        self.has_begun = False
        self.claimant = Claimant(database, holder, rules.max_bytes)
        self._database = database
        self._seconds = rules.lease
        self._on_beat = on_beat
        self._alarm = Alarm()
        # A heartbeat during a claim would hand back what that claim is about to bring.
        self._turn = asyncio.Lock()

    async def keep(self) -> None:
        await keep_trying("heartbeat", lambda: claims.supersede(self._database, self.holder))
        while True:
            await keep_trying("heartbeat", self.beat)
            await self._alarm.sleep(self._seconds / _BEATS_A_LEASE)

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
        self.hurry()

    def hurry(self) -> None:
        """Have the next heartbeat come now."""
        self._alarm.ring()

    def report(self, state: ReplicaState, error: str | None = None) -> None:
        if self.holder.state != "draining":
            self.holder.state, self.holder.error = state, error
            self._alarm.ring()

    async def end(self) -> None:
        await claims.resign(self._database, self.holder)

    async def beat(self) -> None:
        await claims.renew(self._database, self.holder, self._seconds)
        self.has_begun = True
        # Claims go on during this reading, which is slow where vacuum has long been held back.
        before = list(self.held)
        standing = await claims.standing(self._database, self.holder)
        async with self._turn:
            unheld = {token: seq for token, seq in standing.items() if token not in self.held}
        await claims.hand_back(self._database, unheld)
        lost = [self.held[t] for t in before if t in self.held and t not in standing]
        self.forget(lost)
        # Without a lease, every flow looked empty.
        self.claimant.notice()
        self._on_beat(lost)
