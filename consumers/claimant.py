"""Takes a replica's next requests from the flows, in the order that their shares give."""

import math
import time
from collections import Counter

from queue_service.consumers.pacing import POLL_SECONDS
from queue_service.consumers.shares import Shares
from queue_service.ledger import claims, flows
from queue_service.ledger.claims import Claim, Holder, Quota
from queue_service.ledger.database import GROUP_BYTES, Database

_SURVEY_SECONDS = 0.9 * POLL_SECONDS
"""All flows are looked at this often, and in between only those that a signal names."""
_MOST_SIGNALS = 1000


class Claimant:
    def __init__(self, database: Database, holder: Holder) -> None:
        self.shares = Shares()
        self._database = database
        self._holder = holder
        self._heads: dict[int, int] = {}
        self._signalled: set[int] = set()
        self._surveyed_at = -math.inf

    def notice(self, flow: int | None = None) -> None:
        """A flow has new work, or else any may have."""
        if flow is None:
            self._surveyed_at = -math.inf
        else:
            self._signalled.add(flow)
        if len(self._signalled) > _MOST_SIGNALS:
            self._signalled.clear()
            self.notice()

    async def claim(self, count: int) -> list[Claim]:
        """Fewer than `count` if there are no more, or once their bodies fill a group."""
        taken: list[Claim] = []
        try:
            await self._look()
            while not fills_a_group(taken) and (plan := self.shares.plan(count - len(taken))):
                taken += await self._take(plan)
        except BaseException:
            # The next heartbeat hands these back.
            for claim in taken:
                self.shares.close(claim.token)
            self.notice()
            raise
        return taken

    async def _look(self) -> None:
        unknown, self._signalled = self._signalled - self._heads.keys(), set()
        if time.monotonic() - self._surveyed_at >= _SURVEY_SECONDS:
            self._surveyed_at = time.monotonic()
            found = await flows.survey(self._database, self._holder.model)
            for flow_id in self._heads.keys() - {flow.id for flow in found}:
                self._withdraw(flow_id)
            self._offer(found)
            self.shares.forget_idle()
        elif unknown:
            self._offer(await flows.survey(self._database, self._holder.model, unknown))

    async def _take(self, plan: Counter[int]) -> list[Claim]:
        quotas = [Quota(flow, self._heads[flow], count) for flow, count in plan.items()]
        taken, heads = await claims.take(self._database, self._holder, quotas)
        # This may pass a row that another replica had locked and then left. A survey goes back.
        self._heads |= heads
        for claim in taken:
            self.shares.open(claim.token, claim.flow, len(claim.body))
        if not fills_a_group(taken):
            for flow_id in plan - Counter(claim.flow for claim in taken):
                self._withdraw(flow_id)
        return taken

    def _offer(self, found: list[flows.Flow]) -> None:
        self._heads |= {flow.id: flow.head for flow in found}
        self.shares.offer(found)

    def _withdraw(self, flow_id: int) -> None:
        del self._heads[flow_id]
        self.shares.withdraw(flow_id)


def fills_a_group(taken: list[Claim]) -> bool:
    return sum(len(claim.body) for claim in taken) >= GROUP_BYTES
