"""Read a source within its tenant's rate and backlog limit. Unread records wait in Kafka."""

import asyncio
import math
import time

import structlog
from aiokafka import ConsumerRecord

from queue_service.consumers.intake.pace import Pace
from queue_service.kafka.reader import PartitionReader
from queue_service.ledger.db.database import Database
from queue_service.ledger.queue.counters import unfinished_by_tenant
from queue_service.ledger.tenants.rates import RateLimiter
from queue_service.settings import Settings

QUIET_SECONDS = 60
"""A long topic is read in bursts as room frees up. Pauses closer than this are logged as one."""
_RATE_SECONDS = 0.1

log = structlog.get_logger()


class Throttle:
    """Applies back pressure to one source topic."""

    def __init__(self, settings: Settings, database: Database, topic: str) -> None:
        self.topic = topic
        self._settings = settings
        self._database = database
        self._full_at = -math.inf
        self._pace = Pace()
        self._tenant = settings.tenant_of(topic)
        self._rates = RateLimiter(database)

    async def read(self, reader: PartitionReader, wait: float) -> list[ConsumerRecord]:
        """Read as many records as the rate allows now."""
        if (rate := self._settings.tenant(self._tenant).parsed_rate) is None:
            return await reader.read(wait)
        if not (room := self._rates.room_for_bulk(self._tenant, rate)):
            reader.expect_no_progress()
            await asyncio.sleep(min(wait, _RATE_SECONDS))
            return []
        group = await reader.read(wait, room)
        await self._rates.spend(self._tenant, rate, len(group))
        return group

    async def apply_if_due(self, reader: PartitionReader) -> None:
        if self._pace.is_due():
            await self.apply(reader)

    async def apply(self, reader: PartitionReader) -> None:
        """Pause or resume the topic. This follows each group, so one may exceed the limit."""
        tenant = self._settings.full_tenant(self.topic, await unfinished_by_tenant(self._database))
        reader.set_paused(self.topic, tenant is not None)
        if tenant:
            self._pace.mark_active()
            if time.monotonic() - self._full_at > QUIET_SECONDS:
                limit = self._settings.tenant(tenant).max_queued
                facts = {"topic": self.topic, "tenant": tenant, "max_queued": limit}
                log.warning("a topic is paused until its tenant's backlog has room", **facts)
            self._full_at = time.monotonic()
