"""`queue-service workers`: lead the fleet until told to stop, or until Ray is lost."""

import asyncio
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from logging import WARNING
from typing import Any, TypeVar

import ray
import structlog
from ray.exceptions import RayError

from queue_service.base.threads import start_daemon
from queue_service.consumers.fleet.reconciler import Reconciler
from queue_service.consumers.periodic import retry
from queue_service.ledger.db import notifier
from queue_service.ledger.db.activity import Activity
from queue_service.ledger.db.database import Database, LedgerUnavailableError, open_database
from queue_service.ledger.fleet import plans
from queue_service.ledger.fleet.fleet import leadership
from queue_service.ledger.fleet.settings_problems import follow_settings
from queue_service.ledger.stats import demand
from queue_service.settings.live import LiveSettings

T = TypeVar("T")

_ROUND_SECONDS, _IDLE_ROUND_SECONDS = 0.5, 2
_REPUBLISH_SECONDS = plans.FRESH_SECONDS / 4
_RAY_SECONDS = 20

log = structlog.get_logger()


class RayLostError(Exception):
    """Ray can't be reached. No work is lost: a new cluster continues from the ledger."""


def run_workers(live: LiveSettings, *, drain_on_exit: bool) -> None:
    settings = live.current
    try:
        ray.init(settings.ray.address, namespace=settings.ray.namespace, logging_level=WARNING)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise RayLostError(f"Can't join Ray at {settings.ray.address!r}: {error}") from error
    asyncio.run(_Workers(live).run(drain_on_exit))


class _Workers:
    def __init__(self, live: LiveSettings) -> None:
        self._live = live
        self._settings = live.current
        self._reconciler = Reconciler(live.current)
        self._one_at_a_time = threading.Lock()
        self._demands: dict[str, demand.Demand] | None = None
        self._published: dict[str, plans.ModelPlan] | None = None
        self._published_at = 0.0
        self._leads = False

    async def run(self, drain_on_exit: bool) -> None:
        async with open_database(self._settings.postgres) as database:
            leading = asyncio.create_task(retry("workers", lambda: self._lead(database)))
            following = asyncio.create_task(follow_settings(self._live, database, "workers"))
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, leading.cancel)
            with suppress(asyncio.CancelledError):
                await leading
            following.cancel()
            if drain_on_exit and self._leads:
                with suppress(LedgerUnavailableError):  # Otherwise they go stale by themselves.
                    await plans.publish(database, {})
        draining = drain_on_exit and self._leads
        log.info("stopping on a signal", actors="draining" if draining else "left as they are")
        while draining and await self._on_ray(self._reconciler.drain_all):  # noqa: ASYNC110
            await asyncio.sleep(0.1)

    async def _lead(self, database: Database) -> None:
        async with leadership(database, self._stand_by) as check_lead:
            self._leads = True
            log.info("leading the fleet")
            self._published = None
            activity = Activity(database, notifier.READY, notifier.BATCHES)
            listening = asyncio.create_task(activity.run())
            try:
                while True:
                    await _pause(await self._round(database, activity), activity)
                    await check_lead()
            finally:
                listening.cancel()

    async def _round(self, database: Database, activity: Activity) -> "list[Future[Any]]":
        """Run one round. If the fleet is idle, return the replies to its long polls."""
        if (settings := self._live.current) is not self._settings:
            await self._on_ray(lambda: self._reconciler.apply(settings))
            self._settings = settings
        try:
            self._demands = await demand.read(database, settings)
        except LedgerUnavailableError:
            # A slow ledger must not keep a lost actor from being replaced.
            if self._demands is None:
                raise
        demands = self._demands
        is_idle = activity.is_quiet and not any(each.has_work for each in demands.values())
        # An actor that is silent for three leases is replaced, so a long poll must be far shorter.
        seconds = min(_IDLE_ROUND_SECONDS, self._settings.workers.lease / 2) if is_idle else 0
        decided, replies = await self._on_ray(
            lambda: (self._reconciler.reconcile(demands), self._reconciler.ping(seconds))
        )
        is_old = time.monotonic() - self._published_at > _REPUBLISH_SECONDS
        if decided is not None and (decided != self._published or is_old):
            self._published = None  # A write that fails may still have happened.
            await plans.publish(database, decided)
            self._published, self._published_at = decided, time.monotonic()
        return replies

    def _stand_by(self) -> None:
        self._leads = False
        log.info("standing by, as another `workers` leads")
        self._in_a_thread(self._reconciler.stand_down)

    async def _on_ray(self, step: Callable[[], T]) -> T:
        try:
            # Python 3.11's `wait_for` would swallow a signal that comes just as the step ends.
            async with asyncio.timeout(_RAY_SECONDS):
                return await asyncio.wrap_future(self._in_a_thread(step))
        except (TimeoutError, ConnectionError, RayError, SystemExit) as error:
            raise RayLostError(f"Ray is lost: {str(error) or 'it does not answer'}") from error

    def _in_a_thread(self, step: Callable[[], T]) -> "Future[T]":
        """Run a step in a daemon thread, because a call to a dead Ray head may never return."""

        def take() -> T:
            with self._one_at_a_time:
                return step()

        return start_daemon(take)


async def _pause(replies: "list[Future[Any]]", activity: Activity) -> None:
    """Wait for the next round. Work that arrives, or an actor that dies, ends an idle pause."""
    if not replies:
        await asyncio.sleep(_ROUND_SECONDS)
        return

    async def hear_actors() -> None:
        with suppress(RayError):  # The next round reads the error.
            await asyncio.gather(*map(asyncio.wrap_future, replies))

    longest = _IDLE_ROUND_SECONDS + _ROUND_SECONDS
    waits = [asyncio.create_task(hear_actors()), asyncio.create_task(activity.sleep(0, longest))]
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
