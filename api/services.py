"""What the routes work with, made once for each process."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from queue_service.api.actions import Actions
from queue_service.api.auth.tokens import Tokens
from queue_service.api.backlog import Backlog
from queue_service.api.key_reservations import ReservationSweeper
from queue_service.api.monitoring.monitor import Monitor
from queue_service.api.openai.orphans import Orphans
from queue_service.api.reads.barrier import Barrier
from queue_service.api.reads.lookup import Lookup
from queue_service.api.reads.waiters import Waiters
from queue_service.api.streaming.following import Following
from queue_service.api.streaming.watchers import Watchers
from queue_service.api.submit import Submission
from queue_service.base.memory import Memory
from queue_service.kafka.topics import Surveyor
from queue_service.kafka.writer import Writer
from queue_service.ledger.db.database import Database, open_database
from queue_service.settings import Settings
from queue_service.storage.store import Store


@dataclass(frozen=True, slots=True)
class Services:
    settings: Settings
    database: Database
    barrier: Barrier
    waiters: Waiters
    submission: Submission
    lookup: Lookup
    actions: Actions
    watchers: Watchers
    following: Following
    orphans: Orphans
    tokens: Tokens
    store: Store
    monitor: Monitor


@asynccontextmanager
async def open_services(settings: Settings, budgets: Memory) -> AsyncIterator[Services]:
    """Nothing here waits for a connection, so the API starts whatever else is down."""
    writer, surveyor = Writer(settings.kafka), Surveyor(settings.kafka)
    try:
        async with open_database(settings.postgres) as database, asyncio.TaskGroup() as tasks:
            barrier, waiters = Barrier(surveyor, database), Waiters(database)
            backlog = Backlog(settings, database, barrier)
            lookup = Lookup(database, barrier, waiters)
            watchers = Watchers(database, barrier, lookup, budgets)
            orphans, monitor = Orphans(database), Monitor(settings, database)
            sweeper = ReservationSweeper(settings, database, barrier)
            parts = (waiters, watchers, backlog, orphans, monitor, sweeper)
            running = [tasks.create_task(part.run()) for part in parts]
            submission = Submission(settings, writer, database, backlog)
            actions = Actions(settings, database, lookup, submission)
            yield Services(
                settings=settings,
                database=database,
                barrier=barrier,
                waiters=waiters,
                submission=submission,
                lookup=lookup,
                actions=actions,
                watchers=watchers,
                following=Following(watchers, lookup),
                orphans=orphans,
                tokens=Tokens(database),
                store=Store(settings, database),
                monitor=monitor,
            )
            for task in running:
                task.cancel()
    finally:
        await writer.close()
        await surveyor.close()


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


Using = Annotated[Services, Depends(_services)]
