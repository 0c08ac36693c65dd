"""The maintenance role: expire leases and requests, release retries, and apply retention."""

import asyncio
import math
import time
from datetime import datetime
from functools import partial

import structlog

from queue_service.consumers.maintenance.estimator import Census
from queue_service.consumers.maintenance.sampler import keep_history
from queue_service.consumers.periodic import keep_trying
from queue_service.ledger.batches import batches
from queue_service.ledger.db.database import Database
from queue_service.ledger.queue import claims, completion, flows, outbox, stopped_claims, usage
from queue_service.ledger.requests import retention
from queue_service.settings import Settings
from queue_service.storage.store import Store

_USAGE_SECONDS = 5


async def keep_accounts(settings: Settings, database: Database) -> None:
    settle = partial(usage.settle, database, settings.prices)
    forget = partial(usage.forget_old, database, settings.retention.usage)
    while True:
        counts = [await keep_trying("usage", step) for step in (settle, forget)]
        if max(counts) < usage.GROUP:
            await keep_trying("usage", partial(stopped_claims.forget_old, database))
            await asyncio.sleep(_USAGE_SECONDS)


_ROUND_SECONDS = 0.25
_LONGEST_SWEEP_PAUSE_SECONDS = 60
_GROUP_PAUSE_SECONDS = 0.02
_FILE_SWEEP_SECONDS = 1
_IDLE_FLOW_SECONDS = 30
_CENSUS_SECONDS = 1
_CENSUS_FLOWS_A_SECOND = 500
_LONGEST_CENSUS_PAUSE_SECONDS = 10

log = structlog.get_logger()


class Upkeep:
    """Runs the periodic jobs. Its role name in actor names and logs is `upkeep`."""

    def __init__(self, settings: Settings, database: Database) -> None:
        self._settings = settings
        self._lease = settings.workers.lease
        self._retention = settings.retention
        self._weights = {name: tenant.weight for name, tenant in settings.tenants.items()}
        self._database = database
        self._store = Store(settings, database)
        self._last_contact = -math.inf
        self._in_contact_since = math.inf

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            # On its own, so that a long sweep never delays the end of a lease.
            tasks.create_task(self._keep_forgetting())
            tasks.create_task(self._keep_sweeping_files())
            tasks.create_task(self._keep_heads())
            tasks.create_task(self._keep_flows())
            tasks.create_task(self._keep_outlooks())
            tasks.create_task(keep_accounts(self._settings, self._database))
            tasks.create_task(keep_history(self._database))
            while True:
                if await keep_trying("upkeep", self._round):
                    await asyncio.sleep(_ROUND_SECONDS)

    async def _keep_heads(self) -> None:
        while True:
            await keep_trying("flows", partial(flows.move_heads, self._database))
            await asyncio.sleep(_ROUND_SECONDS)

    async def _keep_flows(self) -> None:
        empty: dict[int, int] = {}
        while True:
            # Repeated, because an actor with the old settings may have written last.
            await keep_trying("flows", partial(flows.set_weights, self._database, self._weights))
            empty = await keep_trying("flows", partial(flows.close_idle, self._database, empty))
            await asyncio.sleep(_IDLE_FLOW_SECONDS)

    async def _keep_outlooks(self) -> None:
        census = Census(self._database)
        while True:
            try:
                pause = await keep_trying("outlooks", census.take) / _CENSUS_FLOWS_A_SECOND
            except Exception:
                # A failed estimate must not stop the expiry of leases and requests.
                log.exception("the queue could not be measured")
                census, pause = Census(self._database), math.inf
            await asyncio.sleep(min(max(pause, _CENSUS_SECONDS), _LONGEST_CENSUS_PAUSE_SECONDS))

    async def _keep_forgetting(self) -> None:
        pause = min(self._retention.results / 10, self._retention.ids / 10)
        while True:
            await keep_trying("retention", self._sweep)
            await asyncio.sleep(min(max(pause, _ROUND_SECONDS), _LONGEST_SWEEP_PAUSE_SECONDS))

    async def _keep_sweeping_files(self) -> None:
        while True:
            await keep_trying("files", self._store.sweep)
            await asyncio.sleep(_FILE_SWEEP_SECONDS)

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
        await batches.forget_old(database, max(rules.results + rules.ids, rules.files))

    async def _round(self) -> bool:
        """Release due retries, and expire leases and requests. Return whether nothing is left."""
        await claims.release_postponed(self._database)
        await outbox.release_postponed(self._database)
        if self._contact_seconds() >= self._lease:
            for name in await claims.end_lapsed_leases(self._database):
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
