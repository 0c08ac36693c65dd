"""The maintenance role: expiry, retries, retention, usage, budgets and statistics."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from datetime import datetime
from functools import partial

import structlog

from queue_service.consumers.maintenance.budgets import BudgetCounter
from queue_service.consumers.maintenance.estimator import RateEstimator
from queue_service.consumers.maintenance.sampler import sample_history
from queue_service.consumers.periodic import POLL_SECONDS, Wakeup, repeat, retry
from queue_service.ledger.auth import audit
from queue_service.ledger.batches import batches
from queue_service.ledger.db import notifier
from queue_service.ledger.db.activity import Activity
from queue_service.ledger.db.database import Database, LedgerUnavailableError
from queue_service.ledger.queue import (
    claims,
    completion,
    due_work,
    flows,
    leases,
    outbox,
    stopped_claims,
    usage,
)
from queue_service.ledger.requests import retention
from queue_service.settings import Settings
from queue_service.storage.store import FileStore

_USAGE_SECONDS = 5
_BUDGET_SECONDS = 1
_ROUND_SECONDS = 0.25
_RECONNECT_SECONDS = 5
"""Even a brief outage of Postgres ends every session, so replicas get this long to open others."""
_QUIET_SECONDS = 15
"""The pause of a job that has nothing to do until a request arrives or ends."""
_LONGEST_SWEEP_PAUSE_SECONDS = 60
_GROUP_PAUSE_SECONDS = 0.02
_IDLE_FLOW_SECONDS = 30
_ESTIMATE_SECONDS, _QUIET_ESTIMATE_SECONDS = 1, 4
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
        self._activity = Activity(database, notifier.READY, notifier.ENDED)
        self._files_due = Wakeup()
        self._empty_flows: dict[int, int] = {}
        self._last_contact = self._failed_at = -math.inf
        self._in_contact_since = math.inf

    async def run(self) -> None:
        shortest = min(self._retention.results, self._retention.ids)
        sweep_pause = min(max(shortest / 10, _ROUND_SECONDS), _LONGEST_SWEEP_PAUSE_SECONDS)
        # Each job has its own task, so that a long sweep never delays the expiry of a lease.
        jobs = (
            self._activity.run(),
            self._run_due_work(),
            repeat("retention", self._sweep, sweep_pause),
            repeat("files", self._store.sweep, _LONGEST_SWEEP_PAUSE_SECONDS, self._files_due),
            self._while_active("flows", partial(flows.move_heads, self._database), _ROUND_SECONDS),
            repeat("flows", self._update_flows, _IDLE_FLOW_SECONDS),
            self._while_active("usage", self._roll_up_usage, _USAGE_SECONDS),
            self._estimate_rates(),
            self._count_budgets(),
            sample_history(self._database, self._settings.base_models),
        )
        async with asyncio.TaskGroup() as tasks:
            for job in jobs:
                tasks.create_task(job)

    async def _run_due_work(self) -> None:
        # Longer gaps between rounds would look like outages to `_contact_seconds`.
        longest = min(POLL_SECONDS, self._lease / 4)
        while True:
            if pause := await retry("upkeep", self._round):
                await self._activity.sleep(_ROUND_SECONDS, min(pause, longest))

    async def _while_active(
        self, job: str, step: Callable[[], Awaitable[object]], seconds: float
    ) -> None:
        while True:
            await retry(job, step)
            await self._activity.sleep(seconds, _QUIET_SECONDS)

    async def _update_flows(self) -> None:
        # Repeated, because an actor with the old settings may have written last.
        await flows.set_weights(self._database, self._weights)
        self._empty_flows = await flows.close_idle(self._database, self._empty_flows)

    async def _roll_up_usage(self) -> None:
        while True:
            moved = await usage.roll_up(self._database, self._settings.all_prices)
            deleted = await usage.delete_old(self._database, self._retention.usage)
            if max(moved, deleted) < usage.GROUP:
                break
        await stopped_claims.delete_old(self._database)

    async def _count_budgets(self) -> None:
        counter = BudgetCounter(self._settings, self._database)
        if counter.budgets:
            await self._while_active("budgets", counter.update, _BUDGET_SECONDS)
        # Repeated, because an actor with the old settings may have written last.
        await repeat("budgets", counter.update, _QUIET_SECONDS)

    async def _estimate_rates(self) -> None:
        new_estimator = partial(RateEstimator, self._database, self._settings.base_models)
        estimator = new_estimator()
        while True:
            try:
                pause = await retry("queue stats", estimator.update) / _ESTIMATED_FLOWS_PER_SECOND
            except Exception:
                # A failed estimate must not stop the expiry of leases and requests.
                log.exception("the queue could not be measured")
                estimator, pause = new_estimator(), math.inf
            pause = min(max(pause, _ESTIMATE_SECONDS), _LONGEST_ESTIMATE_PAUSE_SECONDS)
            await self._activity.sleep(pause, 0 if estimator.has_work else _QUIET_ESTIMATE_SECONDS)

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
        await audit.delete_old(database, rules.audit)
        await batches.delete_old(database, max(rules.results + rules.ids, rules.files))

    async def _round(self) -> float:
        """Do the work that is due. Return the seconds until there may be more."""
        database = self._database
        try:
            due = await due_work.read(database)
        except LedgerUnavailableError:
            self._failed_at = time.monotonic()
            raise
        if due.retry <= 0:
            await claims.release_postponed(database)
        if due.delivery <= 0:
            await outbox.release_postponed(database)
        if due.file <= 0:
            self._files_due.wake()
        lost, is_in_contact = [], self._contact_seconds() >= self._lease
        has_settled = is_in_contact and time.monotonic() - self._failed_at > _RECONNECT_SECONDS
        if due.has_lost_session and has_settled:
            await leases.shorten_without_session(database)
        if is_in_contact and due.lease <= 0:
            lost = await leases.delete_expired(database)
        for name in lost:
            log.warning("a lease ran out", replica=name)
        if (lost or due.has_orphans) and (count := await claims.requeue_orphans(database)):
            log.warning("requests of a lost replica are queued again", count=count)
        if due.expiry <= 0 and await completion.expire(database) >= completion.EXPIRY_GROUP:
            return 0
        return _ROUND_SECONDS if due.has_running else max(due.soonest, _ROUND_SECONDS)

    def _contact_seconds(self) -> float:
        """Return how long Postgres has answered without a break.

        No replica can renew during an outage, so each gets a whole lease to do so afterwards.
        """
        now = time.monotonic()
        if now - self._last_contact > self._lease / 2:
            self._in_contact_since = now
        self._last_contact = now
        return now - self._in_contact_since
