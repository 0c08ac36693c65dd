"""A replica holds a lease and keeps one engine alive, which its feeder fills from the queue."""

import asyncio
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from uuid import uuid4

import structlog

from queue_service.backoff import backoff
from queue_service.consumers.feeder import Feeder
from queue_service.consumers.lease import Lease
from queue_service.consumers.recorder import Recorder
from queue_service.consumers.revisions import with_pinned_commit
from queue_service.consumers.server_lock import ServerLock, server_of
from queue_service.consumers.suspects import Suspects
from queue_service.consumers.watchdog import Watchdog, explain
from queue_service.engines import create_engine
from queue_service.engines.protocol import Engine
from queue_service.ledger import signals
from queue_service.ledger.claims import Claim, Holder
from queue_service.ledger.database import Database, LedgerUnavailableError
from queue_service.settings import ModelSettings, Settings

_LONGEST_PAUSE_SECONDS = 60

log = structlog.get_logger()


class Replica:
    def __init__(
        self,
        settings: Settings,
        database: Database,
        model: ModelSettings,
        name: str,
        make_engine: Callable[[ModelSettings], Engine] = create_engine,
        *,
        is_on_trial: bool = False,
    ) -> None:
        holder = Holder(
            id=uuid4(), name=name, model=model.name, host=socket.gethostname(), pid=os.getpid()
        )
        self._rules = settings.workers
        self._database = database
        self._model = model
        self._make_engine = make_engine
        self._engine: Engine | None = None
        self._lease = Lease(database, holder, settings.workers, self._drop)
        self._server_lock = ServerLock(database, holder, server_of(model), self._wake)
        self._recorder = Recorder(database, settings.workers.checkpoint, self._settle)
        self._suspects = Suspects()
        self._watchdog = Watchdog(model.name, settings.workers.stall)
        self._feeder = Feeder(
            model,
            self._rules,
            lease=self._lease,
            recorder=self._recorder,
            suspects=self._suspects,
            watchdog=self._watchdog,
            server_lock=self._server_lock,
        )
        self._is_serving = False
        self._is_in_doubt = is_on_trial
        self._failed_starts = 0
        self._born_at = time.monotonic()
        self._start_seconds = 0.0
        self._died_at = 0.0
        self._log = log.bind(replica=name)

    async def run(self) -> None:
        """Serve until cancelled, and then checkpoint and hand back whatever is unfinished."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._lease.keep())
                tasks.create_task(self._server_lock.run())
                tasks.create_task(self._recorder.run())
                tasks.create_task(self._recorder.audience.run())
                tasks.create_task(signals.listen(self._database, signals.READY, self._on_ready))
                await self._keep_an_engine()
        except asyncio.CancelledError:
            # If this fails, or after a crash, the lease ends by itself.
            with suppress(LedgerUnavailableError):
                await self._recorder.flush()
                await self._lease.end()
            raise
        finally:
            await self._stop_engine()

    async def drain(self) -> None:
        """Claim no more, and give the requests that are held some time to end."""
        self._lease.report("draining")
        self._recorder.save_all()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._rules.drain):
                while self._lease.held and self._is_serving:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)

    def report(self) -> dict[str, Any]:
        """For the fleet. One that can't reach the ledger is of no use, whatever its engine does."""
        holder = self._lease.holder
        is_cut_off = holder.state == "ready" and not self._lease.has_begun
        return {
            "state": "starting" if is_cut_off else holder.state,
            "error": holder.error,
            "in_flight": len(self._lease.held),
            "failed_starts": self._failed_starts,
            "start_seconds": self._start_seconds,
        }

    async def _keep_an_engine(self) -> None:
        while True:
            engine = await self._start_engine()
            self._failed_starts = 0 if engine else self._failed_starts + 1
            if engine:
                self._start_seconds = self._start_seconds or time.monotonic() - self._born_at
                await self._serve(engine)
            await self._stop_engine()
            await asyncio.sleep(backoff(self._failed_starts + 1, 0.25, _LONGEST_PAUSE_SECONDS))

    async def _start_engine(self) -> Engine | None:
        try:
            self._model = await with_pinned_commit(self._database, self._model)
            self._engine = engine = self._make_engine(self._model)
            await engine.start()
            if self._is_in_doubt:
                await self._watchdog.examine(engine)
        except Exception as error:
            cause = explain(error)
            self._log.error("the engine can't start", cause=cause)
            self._lease.report("failed", cause)
            if time.monotonic() - self._died_at > self._rules.lease:
                self._recorder.give_up(self._suspects.release(), as_lost=True)
            return None
        self._log.info("the engine is ready", revision=engine.revision)
        self._is_in_doubt, self._lease.holder.revision = False, engine.revision
        self._lease.report("ready")
        return engine

    async def _serve(self, engine: Engine) -> None:
        self._is_serving = True
        cause = await self._feeder.feed(engine)
        self._is_serving, self._died_at = False, time.monotonic()
        self._is_in_doubt = self._suspects.at_large
        self._lease.report("starting", cause)

    async def _stop_engine(self) -> None:
        if self._engine:
            await self._engine.stop()
            self._engine = None

    def _drop(self, lost: list[Claim]) -> None:
        self._recorder.report_lost(lost)
        self._feeder.drop(lost)
        self._server_lock.hurry()

    def _wake(self) -> None:
        self._feeder.wake()

    def _settle(self, written: list[Claim]) -> None:
        self._lease.forget(written)
        self._feeder.wake()

    def _on_ready(self, payload: str) -> None:
        subject, _, flow = payload.partition(" ")
        if subject == self._model.name:
            self._lease.claimant.notice(int(flow) if flow else None)
            self._feeder.wake()
        elif subject == str(self._lease.holder.id):
            self._lease.hurry()
        elif payload == f"{signals.WATCHED} {self._model.name}":
            self._recorder.audience.notice_watch()
