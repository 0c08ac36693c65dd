"""The long-lived objects that routes use, created once for each API process."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from queue_service.api.abandoned import AbandonedRequests
from queue_service.api.actions import Actions
from queue_service.api.auth.keyring import Keyring
from queue_service.api.auth.tokens import TokenSigner
from queue_service.api.backlog import BacklogLimiter
from queue_service.api.key_reservations import ReservationSweeper
from queue_service.api.limits import TenantLimits
from queue_service.api.monitoring.monitor import Monitor
from queue_service.api.reads.barrier import ReadBarrier
from queue_service.api.reads.lookup import StatusLookup
from queue_service.api.reads.waiters import Waiters
from queue_service.api.streaming.poller import FeedPoller
from queue_service.api.streaming.streams import Streams
from queue_service.api.submit import Submitter
from queue_service.base.memory import MemoryBudgets
from queue_service.kafka.topics import OffsetClient
from queue_service.kafka.writer import Writer
from queue_service.ledger.auth import keys
from queue_service.ledger.db import notifier
from queue_service.ledger.db.database import Database, open_database
from queue_service.ledger.fleet.settings_problems import follow_settings
from queue_service.scheduling.lanes import UnnamedJobs
from queue_service.settings import Settings
from queue_service.settings.live import LiveSettings
from queue_service.storage.store import FileStore


@dataclass(frozen=True, slots=True)
class Services:
    """What a route gets through a parameter of the type `ServicesDep`."""

    live: LiveSettings
    database: Database
    barrier: ReadBarrier
    waiters: Waiters
    submitter: Submitter
    limits: TenantLimits
    lookup: StatusLookup
    actions: Actions
    poller: FeedPoller
    streams: Streams
    abandoned: AbandonedRequests
    tokens: TokenSigner
    store: FileStore
    monitor: Monitor
    unnamed_jobs: UnnamedJobs

    @property
    def settings(self) -> Settings:
        return self.live.current


@asynccontextmanager
async def open_services(
    live: LiveSettings, budgets: MemoryBudgets, keyring: Keyring | None
) -> AsyncIterator[Services]:
    """Create the services and run their background tasks.

    Nothing here waits for a connection, so the API starts even if Kafka or Postgres is down.
    """
    settings = live.current
    writer, offset_client = Writer(settings.kafka), OffsetClient(settings.kafka)
    try:
        async with open_database(settings.postgres) as database, asyncio.TaskGroup() as tasks:
            barrier, waiters = ReadBarrier(offset_client, database), Waiters(database)
            backlog, limits = BacklogLimiter(live, database, barrier), TenantLimits(live, database)
            lookup = StatusLookup(database, barrier, waiters, limits)
            poller = FeedPoller(database, barrier, lookup, budgets)
            abandoned, monitor = AbandonedRequests(database), Monitor(live, database)
            sweeper = ReservationSweeper(settings, database, barrier)
            background = (waiters, poller, backlog, limits, abandoned, monitor, sweeper)
            running = [tasks.create_task(each.run()) for each in background]
            running.append(tasks.create_task(_listen(database, waiters, poller, keyring)))
            running.append(tasks.create_task(follow_settings(live, database, "api")))
            submitter = Submitter(live, writer, database, backlog, limits, waiters)
            actions = Actions(live, database, lookup, submitter)
            yield Services(
                live=live,
                database=database,
                barrier=barrier,
                waiters=waiters,
                submitter=submitter,
                limits=limits,
                lookup=lookup,
                actions=actions,
                poller=poller,
                streams=Streams(poller, lookup),
                abandoned=abandoned,
                tokens=TokenSigner(database),
                store=FileStore(settings, database),
                monitor=monitor,
                unnamed_jobs=UnnamedJobs(),
            )
            for task in running:
                task.cancel()
    finally:
        await writer.close()
        await offset_client.close()


async def _listen(
    database: Database, waiters: Waiters, poller: FeedPoller, keyring: Keyring | None
) -> None:
    """Pass Postgres's notifications on to everything in this process that waits for them."""

    def on_ended(payload: str) -> None:
        waiters.on_ended(payload)
        poller.on_change(payload)

    handlers: dict[str, Callable[[str], None]] = {
        notifier.ENDED: on_ended,
        notifier.OUTPUT: poller.on_change,
    }
    if keyring:
        handlers[keys.CHANGED] = keyring.on_change
    await notifier.listen_each(database, handlers)


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


ServicesDep = Annotated[Services, Depends(_services)]
