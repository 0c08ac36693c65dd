"""A replica claims requests from the ledger and runs them on one engine.

`consumers/intake/consumer.py` admitted the requests. `Replica` holds the lease and keeps an engine
running, and its dispatcher (`dispatcher.py`) repeats these steps:

1. Ask the concurrency limit how many more requests the engine can take (`concurrency.py`).
2. Claim that many, in the order that the scheduling policy chooses (`claiming.py`).
3. Run each on the engine (`executor.py`), when the policy gives it a slot (`engine_slots.py`).
4. Pass each outcome to the completer (`completer.py`), which also saves checkpoints.

If the engine dies or hangs (`watchdog.py`), the replica restarts it, and searches for the request
that caused it (`isolation.py`).

Next, the completer stores each outcome through `queue_service/ledger/queue/completion.py`.
"""

import asyncio
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from uuid import uuid4

import structlog

from queue_service.base.backoff import backoff
from queue_service.consumers.replica.completer import Completer
from queue_service.consumers.replica.dispatcher import Dispatcher
from queue_service.consumers.replica.isolation import PoisonIsolation
from queue_service.consumers.replica.lease import Lease
from queue_service.consumers.replica.revisions import adapter_revisions, with_pinned_commit
from queue_service.consumers.replica.server_lock import ServerLock, server_of
from queue_service.consumers.replica.watchdog import Watchdog, explain
from queue_service.engines import create_engine
from queue_service.engines.protocol import Engine
from queue_service.ledger.db import notifier
from queue_service.ledger.db.database import Database, LedgerUnavailableError
from queue_service.ledger.queue.claims import STARTED, Claim, read_started
from queue_service.ledger.queue.leases import LeaseHolder, take_session_lock
from queue_service.scheduling.adapters import AdapterTurns
from queue_service.settings import ModelSettings, Settings

_LONGEST_RESTART_SECONDS = 60

log = structlog.get_logger()


class Replica:
    """The replica role: holds a lease, and starts and restarts one engine."""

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
        holder = LeaseHolder(
            id=uuid4(), name=name, model=model.name, host=socket.gethostname(), pid=os.getpid()
        )
        self._rules = settings.workers
        self._database = database
        self._model = model
        self._make_engine = make_engine
        self._engine: Engine | None = None
        turns = AdapterTurns(model.adapters, model.adapter_slots)
        self._lease = Lease(database, holder, settings.workers, self._drop, turns)
        self._adapter_revisions: dict[str, str] = {}
        self._server_lock = ServerLock(database, holder, server_of(model), self._wake)
        self._completer = Completer(database, settings.workers.checkpoint, self._settle)
        self._isolation = PoisonIsolation()
        self._watchdog = Watchdog(model.name, settings.workers.stall)
        self._dispatcher = Dispatcher(
            model,
            self._rules,
            lease=self._lease,
            completer=self._completer,
            isolation=self._isolation,
            watchdog=self._watchdog,
            server_lock=self._server_lock,
        )
        self._is_serving = False
        self._needs_probe = is_on_trial
        self._failed_starts = 0
        self._created_at = time.monotonic()
        self._start_seconds = 0.0
        self._died_at = 0.0
        self._log = log.bind(replica=name)

    async def run(self) -> None:
        """Serve until cancelled, and then checkpoint and hand back whatever is unfinished."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._lease.keep())
                tasks.create_task(self._server_lock.run())
                tasks.create_task(self._completer.run())
                tasks.create_task(self._completer.subscriptions.run())
                tasks.create_task(self._listen())
                await self._supervise_engine()
        except asyncio.CancelledError:
            # If this fails, or after a crash, the lease ends by itself.
            with suppress(LedgerUnavailableError):
                await self._completer.flush()
                await self._lease.end()
            raise
        finally:
            await self._stop_engine()

    async def drain(self) -> None:
        """Claim no more, and give the requests that are held some time to end."""
        self._lease.report("draining")
        self._completer.save_all()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._rules.drain):
                while self._lease.held and self._is_serving:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)

    def report(self) -> dict[str, Any]:
        """Return the status for the fleet. A replica is not ready until it reaches the ledger."""
        holder = self._lease.holder
        is_cut_off = holder.state == "ready" and not self._lease.has_begun
        return {
            "state": "starting" if is_cut_off else holder.state,
            "error": holder.error,
            "in_flight": len(self._lease.held),
            "failed_starts": self._failed_starts,
            "start_seconds": self._start_seconds,
        }

    async def _listen(self) -> None:
        await notifier.listen_each(
            self._database,
            {notifier.READY: self._on_ready, STARTED: self._on_started},
            setup=take_session_lock(self._lease.holder),
            on_change=self._lease.refresh,
        )

    async def _supervise_engine(self) -> None:
        """Start an engine, serve until it dies, and start another."""
        while True:
            engine = await self._start_engine()
            self._failed_starts = 0 if engine else self._failed_starts + 1
            if engine:
                self._start_seconds = self._start_seconds or time.monotonic() - self._created_at
                await self._serve(engine)
            await self._stop_engine()
            await asyncio.sleep(backoff(self._failed_starts + 1, 0.25, _LONGEST_RESTART_SECONDS))

    async def _start_engine(self) -> Engine | None:
        try:
            self._model = await with_pinned_commit(self._database, self._model)
            self._adapter_revisions = await adapter_revisions(self._model)
            self._engine = engine = self._make_engine(self._model)
            await engine.start()
            if self._needs_probe:
                await self._watchdog.probe(engine)
        except Exception as error:
            cause = explain(error)
            self._log.error("the engine can't start", cause=cause)
            self._lease.report("failed", cause)
            if time.monotonic() - self._died_at > self._rules.lease:
                self._completer.give_up(self._isolation.release(), as_lost=True)
            return None
        self._log.info("the engine is ready", revision=engine.revision)
        self._needs_probe, self._lease.holder.revision = False, engine.revision
        self._lease.report("ready")
        return engine

    async def _serve(self, engine: Engine) -> None:
        self._is_serving = True
        cause = await self._dispatcher.run(engine, self._adapter_revisions)
        self._is_serving, self._died_at = False, time.monotonic()
        self._needs_probe = self._isolation.is_searching
        self._lease.report("starting", cause)

    async def _stop_engine(self) -> None:
        if self._engine:
            await self._engine.stop()
            self._engine = None

    def _drop(self, lost: list[Claim]) -> None:
        self._completer.report_lost(lost)
        self._dispatcher.drop(lost)
        self._server_lock.refresh()

    def _wake(self) -> None:
        self._dispatcher.wake()

    def _settle(self, written: list[Claim]) -> None:
        self._lease.forget(written)
        self._dispatcher.wake()

    def _on_started(self, payload: str) -> None:
        model, replica, flow, seq, path = read_started(payload)
        if model == self._model.name and replica != str(self._lease.holder.id):
            self._lease.claimant.order.start_elsewhere(replica, flow, seq, path)

    def _on_ready(self, payload: str) -> None:
        """Handle a notification. `notifier.READY` describes the payloads."""
        subject, _, flow = payload.partition(" ")
        if subject == self._model.name:
            self._lease.claimant.notice(int(flow) if flow else None)
            self._dispatcher.wake()
        elif subject == str(self._lease.holder.id):
            self._lease.refresh()
        elif payload == f"{notifier.WATCHED} {self._model.name}":
            self._completer.subscriptions.notice_watch()
