"""A replica claims requests from the ledger and runs them on one engine.

`consumers/intake/consumer.py` admitted the requests. `Replica` holds the lease and keeps an engine
running, and its `Dispatcher` repeats these steps:

1. Ask the concurrency limit how many more requests the engine can take (`concurrency.py`).
2. Claim that many, in the order that the fair scheduler chooses (`claiming.py`).
3. Run each on the engine (`executor.py`), which buffers its output (`output.py`).
4. Pass each outcome to the completer (`completer.py`), which also saves checkpoints.

If the engine dies or hangs (`watchdog.py`), the replica restarts it, and searches for the request
that caused it (`isolation.py`).

Next, the completer stores each outcome through `queue_service/ledger/queue/completion.py`.
"""

import asyncio
import os
import socket
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from uuid import uuid4

import structlog

from queue_service.base.backoff import backoff
from queue_service.consumers.periodic import POLL_SECONDS, Wakeup, retry
from queue_service.consumers.replica.claiming import Lease, fills_a_group
from queue_service.consumers.replica.completer import Completer
from queue_service.consumers.replica.concurrency import LONGEST_PAUSE_SECONDS, ConcurrencyLimit
from queue_service.consumers.replica.executor import Executor
from queue_service.consumers.replica.isolation import (
    CRASHES_TO_FAIL,
    LOSSES_TO_FAIL,
    PoisonIsolation,
)
from queue_service.consumers.replica.output import model_fingerprint
from queue_service.consumers.replica.revisions import with_pinned_commit
from queue_service.consumers.replica.server_lock import ServerLock, server_of
from queue_service.consumers.replica.watchdog import Watchdog, explain
from queue_service.engines import create_engine
from queue_service.engines.protocol import BusyError, Engine, EngineDeadError, Load
from queue_service.ledger.db import notifier
from queue_service.ledger.db.database import Database, LedgerUnavailableError
from queue_service.ledger.queue.claims import Claim, LeaseHolder
from queue_service.settings import ModelSettings, Settings
from queue_service.settings.service import WorkerSettings

_REFUSALS_TO_SET_ASIDE = 2
_ASIDE_SECONDS = (1, 8)
"""The first and the longest time for which a request is set aside."""
_REMEMBERED_REFUSALS = 4096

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
        self._lease = Lease(database, holder, settings.workers, self._drop)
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
                tasks.create_task(notifier.listen(self._database, notifier.READY, self._on_ready))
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
        cause = await self._dispatcher.run(engine)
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


class Dispatcher:
    """Keeps an engine supplied with claims, up to the concurrency limit."""

    def __init__(
        self,
        model: ModelSettings,
        rules: WorkerSettings,
        *,
        lease: Lease,
        completer: Completer,
        isolation: PoisonIsolation,
        watchdog: Watchdog,
        server_lock: ServerLock,
    ) -> None:
        self._model = model
        self._rules = rules
        self._lease = lease
        self._completer = completer
        self._isolation = isolation
        self._watchdog = watchdog
        self._server_lock = server_lock
        self._running: dict[int, asyncio.Task[None]] = {}
        self._wakeup = Wakeup()
        self._limit = ConcurrencyLimit(model.max_in_flight, None)
        self._refusals: OrderedDict[int, int] = OrderedDict()

    async def run(self, engine: Engine) -> str:
        """Keep the engine full until it dies, and return the cause."""
        self._limit = ConcurrencyLimit(self._model.max_in_flight, engine.slots)
        executor = Executor(
            engine=engine,
            model_fingerprint=model_fingerprint(self._model, engine.revision),
            watchdog=self._watchdog,
            completer=self._completer,
            isolation=self._isolation,
            scheduler=self._lease.claimant.scheduler,
            rules=self._rules,
            is_remote=self._model.engine.type == "openai",
        )
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._watchdog.watch(engine, self._stall_timeout, self))
                while True:
                    for claim in await self._next_claims(executor):
                        attempt = tasks.create_task(self._attempt(executor, claim))
                        self._running[claim.token] = attempt
                    pause = self._limit.paused_until - time.monotonic()
                    await self._wakeup.sleep(pause if 0 < pause < POLL_SECONDS else POLL_SECONDS)
        except* EngineDeadError as deaths:
            cause = _first_cause(deaths)
        self._on_engine_death(executor, cause)
        self._server_lock.leave()
        return cause

    def wake(self) -> None:
        self._wakeup.wake()

    def drop(self, lost: list[Claim]) -> None:
        """Cancel the attempts of claims that the ledger has taken away."""
        for claim in lost:
            if task := self._running.pop(claim.token, None):
                task.cancel()
        self._wakeup.wake()

    def wants_reading(self) -> bool:
        return self._limit.is_rising(time.monotonic())

    def read(self, load: Load) -> None:
        # Suspects run in groups of a fixed size, which says nothing about the engine's capacity.
        if not self._isolation.is_searching:
            before = self._limit.value
            self._limit.on_load(load, len(self._running), time.monotonic())
            if self._limit.value > before:
                self._wakeup.wake()

    async def _next_claims(self, executor: Executor) -> list[Claim]:
        """Return what to start now: new claims, or suspects during a search for a poison."""
        if self._isolation.is_searching:
            is_cleared = all(map(self._completer.has_advanced, self._running))
            return await self._next_suspects(executor) if is_cleared else []
        claims = await retry("claim", self._claim_for_free_slots)
        if (left_out := self._isolation.screen(claims)) is None:
            return claims
        # Hand these back before a suspect runs, or its next crash would count against them too.
        self._lease.forget(left_out)
        await retry("heartbeat", self._lease.heartbeat)
        return []

    async def _claim_for_free_slots(self) -> list[Claim]:
        if not self._server_lock.may_start(is_idle=not self._running):
            return []
        room = self._limit.room(len(self._running), time.monotonic())
        room = min(room, self._model.max_in_flight - len(self._lease.held))
        if room <= 0 or self._lease.holder.state != "ready" or self._isolation.is_searching:
            return []
        claims = await self._lease.claim(room)
        if len(claims) == room:
            self._limit.on_filled()
        elif fills_a_group(claims):
            self._wakeup.wake()
        return claims

    async def _next_suspects(self, executor: Executor) -> list[Claim]:
        """Return the next group of suspects, once the engine and the server lock allow it."""
        if self._isolation.tries_one_alone:
            self._server_lock.release()
        if (group := self._isolation.next_group()) is None:
            self._wakeup.wake()
            return []
        is_idle, lock = not self._running, self._server_lock
        if not (lock.acquire() if is_idle and len(group) == 1 else lock.may_start(is_idle=is_idle)):
            return []
        self._wakeup.wake()
        if not self._running:
            await self._watchdog.probe(executor.engine)
        self._isolation.try_group(has_others=bool(self._running))
        # A remote server's crash can't have killed a replica, so its losses prove nothing.
        if group[0].losses >= LOSSES_TO_FAIL and not executor.is_remote:
            message = f"{group[0].losses} replicas in a row were lost while they ran this request."
            executor.fail(group[0], "engine_crashed", message)
            return []
        return [claim for claim in group if claim.token in self._lease.held]

    async def _attempt(self, executor: Executor, claim: Claim) -> None:
        """Run one attempt. If the engine dies, it stays in `_running` for `_on_engine_death`."""
        try:
            await executor.run(claim)
            self._limit.on_ended()
        except BusyError as error:
            await self._on_refused(claim, error.retry_after)
            self._completer.discard([claim])
            self._lease.hand_back([claim])
        self._running.pop(claim.token, None)
        self._wakeup.wake()

    async def _on_refused(self, claim: Claim, retry_after: float | None) -> None:
        """Lower the limit, or delay a request that the server keeps refusing, perhaps for its size.

        If that request were handed back at once, it would be first in the queue and take every free
        slot.
        """
        now, others = time.monotonic(), len(self._running) - 1
        # Count a refusal only while the limit is held. Otherwise it just answers a probe for more.
        count = self._refusals.pop(claim.seq, 0) + (now < self._limit.held_until)
        self._refusals[claim.seq] = count
        if len(self._refusals) > _REMEMBERED_REFUSALS:
            self._refusals.popitem(last=False)
        if others and count >= _REFUSALS_TO_SET_ASIDE:
            pause = retry_after or backoff(count - 1, *_ASIDE_SECONDS)
            await asyncio.sleep(min(pause, LONGEST_PAUSE_SECONDS))
        else:
            self._limit.on_refused(others, retry_after, now)

    def _on_engine_death(self, executor: Executor, cause: str) -> None:
        """Sort the interrupted requests into cleared, suspect and poison."""
        caught = [claim for token, claim in self._lease.held.items() if token in self._running]
        self._running.clear()
        name = self._lease.holder.name
        log.error("the engine died", replica=name, cause=cause, requests=len(caught))
        suspects, advanced = [], []
        message = f"This request crashed the engine {CRASHES_TO_FAIL} times while alone: {cause}"
        for claim in caught:
            if self._completer.has_advanced(claim.token):
                advanced.append(claim)
            elif executor.is_remote and self._isolation.is_alone(claim):
                executor.strike(claim, "engine_crashed", message)
            elif self._isolation.confirms_poison(claim):
                executor.fail(claim, "engine_crashed", message)
            else:
                suspects.append(claim)
        self._completer.give_up(self._isolation.narrow(suspects, advanced), as_lost=False)
        self._completer.save_all()

    def _stall_timeout(self) -> float | None:
        engine = self._model.engine
        if engine.type == "openai" and self._running and self._isolation.tries_one_alone:
            # A healthy remote server may report no progress, and take minutes on one prompt.
            return max(self._rules.stall, 0.9 * engine.stall_seconds)
        return self._rules.stall if self._running else None


def _first_cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error)
