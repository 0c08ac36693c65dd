"""`queue-service workers`: lead the fleet until told to stop, or until Ray is lost."""

import asyncio
import signal
import threading
from concurrent.futures import Future
from contextlib import suppress
from logging import WARNING

import ray
import structlog
from ray.exceptions import RayError

from queue_service.consumers.fleet import Fleet
from queue_service.consumers.pacing import keep_trying
from queue_service.ledger.database import Database, open_database
from queue_service.ledger.fleet import leadership
from queue_service.settings import Settings

_ROUND_SECONDS = 0.5
_RAY_SECONDS = 20

log = structlog.get_logger()


class RayLostError(Exception):
    """Ray can't be reached. Its actors hold nothing that a new cluster can't pick up."""


def run_workers(settings: Settings, *, drain_on_exit: bool) -> None:
    try:
        ray.init(settings.ray.address, namespace=settings.ray.namespace, logging_level=WARNING)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise RayLostError(f"Can't join Ray at {settings.ray.address!r}: {error}") from error
    asyncio.run(_Workers(settings).run(drain_on_exit))


class _Workers:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._fleet = Fleet(settings)
        self._one_at_a_time = threading.Lock()
        self._leads = False

    async def run(self, drain_on_exit: bool) -> None:
        async with open_database(self._settings.postgres) as database:
            leading = asyncio.create_task(keep_trying("workers", lambda: self._lead(database)))
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, leading.cancel)
            with suppress(asyncio.CancelledError):
                await leading
        draining = drain_on_exit and self._leads
        log.info("stopping on a signal", actors="draining" if draining else "left as they are")
        while draining and await self._reconcile(wanted=False):  # noqa: ASYNC110
            await asyncio.sleep(0.1)

    async def _lead(self, database: Database) -> None:
        async with leadership(database, self._stand_by) as check_lead:
            self._leads = True
            log.info("leading the fleet")
            while True:
                await self._reconcile(wanted=True)
                await asyncio.sleep(_ROUND_SECONDS)
                await check_lead()

    def _stand_by(self) -> None:
        self._leads = False
        log.info("standing by, as another `workers` leads")

    async def _reconcile(self, *, wanted: bool) -> bool:
        """In a daemon thread, since a call to a dead Ray head may never return."""
        outcome: Future[bool] = Future()
        outcome.set_running_or_notify_cancel()

        def step() -> None:
            try:
                with self._one_at_a_time:
                    outcome.set_result(self._fleet.reconcile(wanted=wanted))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=step, daemon=True).start()
        try:
            return await asyncio.wait_for(asyncio.wrap_future(outcome), _RAY_SECONDS)
        except (TimeoutError, ConnectionError, RayError) as error:
            raise RayLostError(f"Ray is lost: {str(error) or 'it does not answer'}") from error
