"""Serve the fleet's state to operators, and cached metrics to scrapers."""

import asyncio
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from queue_service.api.monitoring import metrics
from queue_service.api.monitoring.fleet import read_fleet
from queue_service.api.monitoring.intake import IntakeMonitor, KafkaOffsets
from queue_service.api.monitoring.schemas import Fleet
from queue_service.ledger.db.database import Database, LedgerUnavailableError, deadline
from queue_service.ledger.fleet import fleet
from queue_service.ledger.queue import counters, usage
from queue_service.ledger.stats import health
from queue_service.settings.live import LiveSettings

CACHE_SECONDS = 2
"""The minimum time between two ledger reads for /metrics, which needs no API key."""

_LEDGER_SECONDS = 4
"""With Kafka's 2 seconds, this stays well within Prometheus's scrape timeout of 10 seconds."""


@dataclass(frozen=True, slots=True)
class _Families(Collector):
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


class Monitor:
    """Reads the data behind `/v1/fleet` and `/metrics`."""

    def __init__(self, live: LiveSettings, database: Database) -> None:
        self._live = live
        self._database = database
        self._intake_monitor = IntakeMonitor(live, database)
        self._lock = asyncio.Lock()
        self._public = self._private = b""
        self._read_at = -math.inf

    async def run(self) -> None:
        await self._intake_monitor.run()

    async def fleet(self) -> Fleet:
        return await self._fleet(await self._intake_monitor.offsets())

    async def metrics(self, *, with_tenants: bool) -> bytes:
        asked_at = time.monotonic()
        async with self._lock:
            if asked_at - self._read_at >= CACHE_SECONDS:
                public, private = await self._measure()
                self._public, self._private = _text(public), _text(private)
                self._read_at = time.monotonic()
        return self._public + (self._private if with_tenants else b"")

    async def _fleet(self, offsets: KafkaOffsets) -> Fleet:
        return await read_fleet(self._live.current, self._database, self._intake_monitor, offsets)

    async def _measure(self) -> tuple[list[Metric], list[Metric]]:
        """Return the public metrics, and separately those that name tenants."""
        settings, database = self._live.current, self._database
        offsets = await self._intake_monitor.offsets()
        try:
            async with deadline(_LEDGER_SECONDS):
                found = await self._fleet(offsets)
                admitted, totals = await fleet.admitted(database), await usage.totals(database)
                timings = await health.timings(database, settings.base_models)
                unfinished = await counters.unfinished_by_tenant(database)
        except LedgerUnavailableError:
            return list(metrics.of_connections(offsets, settings, postgres_up=False)), []
        public = [
            *metrics.of_connections(offsets, settings, postgres_up=True),
            *metrics.of_service(found),
            *metrics.of_models(found.models),
            *metrics.of_totals(found.models, admitted, totals, settings),
            *metrics.of_timings(timings),
        ]
        return public, list(metrics.of_tenants(unfinished, settings))


def _text(families: list[Metric]) -> bytes:
    return generate_latest(_Families(families))
