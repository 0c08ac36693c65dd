"""The maintenance role: expire leases and requests, release retries, and apply retention."""

import asyncio
import math
import time
from datetime import datetime
from functools import partial

import structlog

from queue_service.consumers.maintenance.estimator import RateEstimator
from queue_service.consumers.maintenance.sampler import sample_history
from queue_service.consumers.periodic import repeat, retry
from queue_service.ledger.batches import batches
from queue_service.ledger.db.database import Database
from queue_service.ledger.queue import claims, completion, flows, outbox, stopped_claims, usage
from queue_service.ledger.requests import retention
from queue_service.settings import Settings
from queue_service.storage.store import FileStore

_USAGE_SECONDS = 5
_ROUND_SECONDS = 0.25
_LONGEST_SWEEP_PAUSE_SECONDS = 60
_GROUP_PAUSE_SECONDS = 0.02
_FILE_SWEEP_SECONDS = 1
_IDLE_FLOW_SECONDS = 30
_ESTIMATE_SECONDS = 1
_ESTIMATED_FLOWS_PER_SECOND = 500
_LONGEST_ESTIMATE_PAUSE_SECONDS = 10

log = structlog.get_logger()


class Maintenance:
    """Runs the periodic jobs. Its role name in actor names and logs is `upkeep`."""

    def __init__(self, settings: Settings, database: Database) -> None:
        self._settings = settings
        self._lease = settings.workers.lease
        self._retention = settings.retention
        self._weights = {name: tenant.weight for name, tenant in settings.tenants.items()}
        self._database = database
        self._store = FileStore(settings, database)
        self._empty_flows: dict[int, int] = {}
        self._last_contact = -math.inf
        self._in_contact_since = math.inf

    async def run(self) -> None:
        shortest = min(self._retention.results, self._retention.ids)
        sweep_pause = min(max(shortest / 10, _ROUND_SECONDS), _LONGEST_SWEEP_PAUSE_SECONDS)
        # Each job has its own task, so that a long sweep never delays the expiry of a lease.
        jobs = (
            repeat("upkeep", self._run_due_work, _ROUND_SECONDS),
            repeat("retention", self._sweep, sweep_pause),
            repeat("files", self._store.sweep, _FILE_SWEEP_SECONDS),
            repeat("flows", partial(flows.move_heads, self._database), _ROUND_SECONDS),
            repeat("flows", self._update_flows, _IDLE_FLOW_SECONDS),
            repeat("usage", self._roll_up_usage, _USAGE_SECONDS),
            self._estimate_rates(),
            sample_history(self._database),
        )
        async with asyncio.TaskGroup() as tasks:
            for job in jobs:
                tasks.create_task(job)

    async def _run_due_work(self) -> None:
        while not await self._round():
            pass

    async def _update_flows(self) -> None:
        # Repeated, because an actor with the old settings may have written last.
        await flows.set_weights(self._database, self._weights)
        self._empty_flows = await flows.close_idle(self._database, self._empty_flows)

    async def _roll_up_usage(self) -> None:
        while True:
            moved = await usage.roll_up(self._database, self._settings.prices)
            deleted = await usage.delete_old(self._database, self._retention.usage)
            if max(moved, deleted) < usage.GROUP:
                break
        await stopped_claims.delete_old(self._database)

    async def _estimate_rates(self) -> None:
        estimator = RateEstimator(self._database)
        while True:
            try:
                pause = await retry("queue stats", estimator.update) / _ESTIMATED_FLOWS_PER_SECOND
            except Exception:
                # A failed estimate must not stop the expiry of leases and requests.
                log.exception("the queue could not be measured")
                estimator, pause = RateEstimator(self._database), math.inf
            await asyncio.sleep(min(max(pause, _ESTIMATE_SECONDS), _LONGEST_ESTIMATE_PAUSE_SECONDS))

    async def _sweep(self) -> None:
        rules, database = self._retention, self._database
        reached: datetime | None = None
        while True:
            reached = await retention.erase_old(
                database, age=rules.results, keep_id=rules.ids, after=reached
            )
            dropped = await retention.drop_old_tombstones(database)
            if reached is None and dropped < retention.GROUP:
                break
            await asyncio.sleep(_GROUP_PAUSE_SECONDS)
        await batches.delete_old(database, max(rules.results + rules.ids, rules.files))

    async def _round(self) -> bool:
        """Release due retries, and expire leases and requests. Return whether nothing is left."""
        await claims.release_postponed(self._database)
        await outbox.release_postponed(self._database)
        if self._contact_seconds() >= self._lease:
            for name in await claims.delete_expired_leases(self._database):
                log.warning("a lease ran out", replica=name)
        if count := await claims.requeue_orphans(self._database):
            log.warning("requests of a lost replica are queued again", count=count)
        return await completion.expire(self._database) < completion.EXPIRY_GROUP

    def _contact_seconds(self) -> float:
        """Return how long Postgres has answered without a break.

        No replica can renew during an outage, so each gets a whole lease to do so afterwards.
        """
        now = time.monotonic()
        if now - self._last_contact > self._lease / 2:
            self._in_contact_since = now
        self._last_contact = now
        return now - self._in_contact_since
