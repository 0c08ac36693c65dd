"""The Ray actor that runs one consumer."""

import asyncio
import os
import signal
import threading
import time
from concurrent.futures import Future
from typing import Any

import ray
import structlog
import uvloop

from queue_service.base import process
from queue_service.consumers.batches.worker import BatchWorker
from queue_service.consumers.delivery.webhooks import Delivery
from queue_service.consumers.intake.consumer import Intake
from queue_service.consumers.maintenance.maintenance import Maintenance
from queue_service.consumers.replica.replica import Replica
from queue_service.consumers.specs import ActorSpec, Pool
from queue_service.ledger.db.database import Database, open_database
from queue_service.settings import Settings
from queue_service.telemetry import startup

_Consumer = Intake | Replica | Delivery | Maintenance | BatchWorker

_READY_STATUS = {
    "state": "ready",
    "error": None,
    "in_flight": 0,
    "failed_starts": 0,
    "start_seconds": 0,
}

_CANCEL_POLL_SECONDS = 0.25

log = structlog.get_logger()


class Actor:
    """Runs a consumer in a thread.

    It starts in the constructor, which is all that Ray reruns when it restarts an actor.
    """

    def __init__(self, settings: Settings, spec: ActorSpec) -> None:
        startup.start(settings, spec.role, spec.name)
        process.tune_gc()
        self._settings = settings
        self._spec = spec
        self._wake = asyncio.Event()
        self._running: Future[tuple[asyncio.AbstractEventLoop, _Consumer]] = Future()
        self._thread = threading.Thread(target=self._main, name=spec.role, daemon=True)
        self._thread.start()
        signal.signal(signal.SIGTERM, self._on_sigterm)

    def ping(self) -> dict[str, Any] | None:
        """Return the actor's status once its event loop has responded, or None after `stop`.

        A later release's `workers` reads this, so it is plain data with stable keys.
        """
        if not self._thread.is_alive():
            return None
        loop, consumer = self._running.result()
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()
        report = consumer.report() if isinstance(consumer, Replica) else _READY_STATUS
        return report | {"node": ray.get_runtime_context().get_node_id(), "pid": os.getpid()}

    def ping_after(self, seconds: float) -> dict[str, Any] | None:
        """Like `ping`, as a long poll, which `ray.cancel` ends early.

        The call fails as soon as the actor dies, so an idle leader need not keep asking. It also
        occupies the main thread, which Ray wakes a hundred times a second between calls.
        """
        until, context = time.monotonic() + seconds, ray.get_runtime_context()
        while (left := until - time.monotonic()) > 0 and not context.is_canceled():
            time.sleep(min(left, _CANCEL_POLL_SECONDS))
        return self.ping()

    def pool(self) -> Pool | None:
        """Return the pool, which another `workers` needs to start this version again."""
        return self._spec.pool

    def stop(self) -> None:
        """Return once the consumer has finished or handed back its work."""
        if self._thread.is_alive():
            self._running.result()[0].call_soon_threadsafe(self._wake.set)
            self._thread.join()
        startup.stop()

    def _on_sigterm(self, *_: object) -> None:
        """Drain before exiting, unlike Ray's handler. Ray restarts the actor if its node lives."""
        log.info("draining on SIGTERM", actor=self._spec.name)
        threading.Thread(target=self._stop_and_exit, daemon=True).start()

    def _stop_and_exit(self) -> None:
        self.stop()
        os._exit(1)

    def _main(self) -> None:
        try:
            uvloop.run(_work(self._settings, self._spec, self._wake, self._running))
        except BaseException:
            log.exception("an actor crashed, and Ray will start it again", actor=self._spec.name)
            os._exit(1)


async def _work(
    settings: Settings, spec: ActorSpec, wake: asyncio.Event, started: "Future[Any]"
) -> None:
    """Run the consumer until `wake` is set.

    This is not a method, because Ray constructs a class with an async method off the main thread,
    where it can't install signal handlers.
    """
    async with open_database(settings.postgres) as database, asyncio.TaskGroup() as tasks:
        consumer = _consumer(settings, database, spec)
        started.set_result((asyncio.get_running_loop(), consumer))
        running = tasks.create_task(consumer.run())
        running.add_done_callback(lambda _: wake.set())
        await wake.wait()
        if running.done():
            raise RuntimeError("The consumer stopped unexpectedly.")
        if isinstance(consumer, Replica):
            await consumer.drain()
        running.cancel()


def _consumer(settings: Settings, database: Database, spec: ActorSpec) -> _Consumer:
    if spec.pool is not None:
        return Replica(settings, database, spec.pool.model, spec.name, is_on_trial=spec.is_on_trial)
    if spec.role == "intake":
        return Intake(settings, database, spec.index)
    if spec.role == "batches":
        return BatchWorker(settings, database)
    return (
        Delivery(settings, database) if spec.role == "delivery" else Maintenance(settings, database)
    )
