"""Pause a source while its tenant's backlog is full. Unread records wait in Kafka."""

import math
import time

import structlog

from queue_service.consumers.intake.pace import Pace
from queue_service.kafka.reader import PartitionReader
from queue_service.ledger.db.database import Database
from queue_service.ledger.queue.counters import unfinished_by_tenant
from queue_service.settings import Settings

QUIET_SECONDS = 60
"""A long topic is read in bursts as room frees up. Pauses closer than this are logged as one."""

log = structlog.get_logger()


class Throttle:
    """Applies back pressure to one source topic."""

    def __init__(self, settings: Settings, database: Database, topic: str) -> None:
        self.topic = topic
        self._settings = settings
        self._database = database
        self._full_at = -math.inf
        self._pace = Pace()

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
