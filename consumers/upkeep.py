"""What time alone changes in the ledger: leases run out, retries fall due, requests expire."""

import asyncio
import math
import time

import structlog

from queue_service.consumers.pacing import keep_trying
from queue_service.ledger import claims, endings, outbox
from queue_service.ledger.database import Database
from queue_service.settings import Settings

_ROUND_SECONDS = 0.25

log = structlog.get_logger()


class Upkeep:
    def __init__(self, settings: Settings, database: Database) -> None:
        self._lease = settings.workers.lease
        self._database = database
        self._last_contact = -math.inf
        self._in_contact_since = math.inf

    async def run(self) -> None:
        while True:
            if await keep_trying("upkeep", self._round):
                await asyncio.sleep(_ROUND_SECONDS)

    async def _round(self) -> bool:
        """Return whether all that was due is done."""
        await claims.release_postponed(self._database)
        await outbox.release_postponed(self._database)
        if self._contact_seconds() >= self._lease:
            for name in await claims.end_lapsed_leases(self._database):
                log.warning("a lease ran out", replica=name)
        if count := await claims.requeue_orphans(self._database):
            log.warning("requests of a lost replica are queued again", count=count)
        return await endings.expire(self._database) < endings.EXPIRY_GROUP

    def _contact_seconds(self) -> float:
        """How long Postgres has answered without a break.

        While it was away no replica could renew, so each gets a whole lease to do so afterwards.
        """
        now = time.monotonic()
        if now - self._last_contact > self._lease / 2:
            self._in_contact_since = now
        self._last_contact = now
        return now - self._in_contact_since
