"""Lease the batches that need loading or closing, and run those jobs."""

import asyncio
from collections import Counter
from collections.abc import Callable
from functools import partial

import structlog

from queue_service.consumers.batches.closing import CloseJob
from queue_service.consumers.batches.loading import LoadJob
from queue_service.consumers.periodic import Wakeup, retry
from queue_service.ledger.batches import batch_work
from queue_service.ledger.batches.batch_work import Job, Kind
from queue_service.ledger.db import notifier
from queue_service.ledger.db.database import Database
from queue_service.ledger.tenants.rates import RateLimiter
from queue_service.settings import Settings
from queue_service.storage.store import FileStore

MAX_JOBS = 32
MAX_JOBS_PER_TENANT = 4
"""Both limits are per kind of job, and exclude loads that wait for room."""
MAX_HELD_PER_TENANT = 32

_LOOK_SECONDS = 0.25
_BATCHES_PER_SECOND = 2000
_RENEW_SECONDS = 0.5

log = structlog.get_logger()


class BatchWorker:
    """The batches role: runs load and close jobs, and advances running batches."""

    def __init__(self, settings: Settings, database: Database) -> None:
        self._database = database
        self._lease = settings.workers.lease
        parts = (settings, database, FileStore(settings, database))
        self._steps: dict[Kind, Callable[[Job], LoadJob | CloseJob]] = {
            "load": partial(LoadJob, *parts, asyncio.Lock(), RateLimiter(database)),
            "close": partial(CloseJob, *parts),
        }
        self._wakeup = Wakeup()
        self._has_open = asyncio.Event()
        self._held: dict[Kind, dict[str, Job]] = {"load": {}, "close": {}}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(notifier.listen(self._database, notifier.BATCHES, self._wakeup.wake))
            tasks.create_task(self._keep_advancing())
            while True:
                if await retry("batches", partial(batch_work.any_open, self._database)):
                    self._has_open.set()
                    await self._start_jobs(tasks)
                else:
                    self._has_open.clear()
                await self._wakeup.sleep()

    async def _start_jobs(self, tasks: asyncio.TaskGroup) -> None:
        for kind, held in self._held.items():
            while job := await retry("batches", partial(self._take, kind)):
                held[job.batch.id] = job
                tasks.create_task(self._hold(kind, job))

    async def _keep_advancing(self) -> None:
        while True:
            await self._has_open.wait()
            running = await retry("batches", partial(batch_work.advance, self._database))
            await asyncio.sleep(max(_LOOK_SECONDS, running / _BATCHES_PER_SECOND))

    async def _take(self, kind: Kind) -> Job | None:
        held = self._held[kind]
        working = Counter(job.batch.tenant for job in held.values() if not job.is_waiting)
        if working.total() >= MAX_JOBS:
            return None
        full = [
            tenant
            for tenant, count in Counter(job.batch.tenant for job in held.values()).items()
            if count >= MAX_HELD_PER_TENANT or working[tenant] >= MAX_JOBS_PER_TENANT
        ]
        return await batch_work.take(
            self._database, kind, self._lease, held=held, full_tenants=full
        )

    async def _hold(self, kind: Kind, job: Job) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                work = tasks.create_task(self._steps[kind](job).run())
                lease = tasks.create_task(self._keep_lease(job))
                work.add_done_callback(lambda _: lease.cancel())
                lease.add_done_callback(lambda _: work.cancel())
        except Exception:
            # For example, a full disk. The job is taken again once its lease expires.
            log.exception("work on a batch failed, and will be retried", batch=job.batch.id)
        del self._held[kind][job.batch.id]
        self._wakeup.wake()

    async def _keep_lease(self, job: Job) -> None:
        """Renew the job's lease, and return once it is lost."""
        renew = partial(batch_work.renew, self._database, job, self._lease)
        while True:
            await asyncio.sleep(min(self._lease / 3, _RENEW_SECONDS))
            if not await retry("batches", renew):
                return
