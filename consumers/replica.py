"""A replica keeps one engine full from its model's queue."""

import asyncio
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from uuid import uuid4

import structlog

from queue_service.backoff import backoff
from queue_service.consumers.attempts import Attempts
from queue_service.consumers.drafts import lineage
from queue_service.consumers.lease import Lease
from queue_service.consumers.pacing import Alarm, keep_trying
from queue_service.consumers.recorder import Recorder
from queue_service.consumers.suspects import KILLS_TO_CONVICT, LOSSES_TO_CONVICT, Suspects
from queue_service.consumers.watchdog import Watchdog, explain
from queue_service.engines import create_engine
from queue_service.engines.protocol import BusyError, Engine, EngineDeadError
from queue_service.ledger import signals
from queue_service.ledger.claims import Claim, Holder
from queue_service.ledger.database import GROUP_BYTES, Database, LedgerUnavailableError
from queue_service.settings import ModelSettings, Settings

_BUSY_SECONDS = (0.25, 8)
"""The first and the longest pause after the engine has turned everything away."""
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
    ) -> None:
        holder = Holder(
            id=uuid4(), name=name, model=model.name, host=socket.gethostname(), pid=os.getpid()
        )
        self._rules = settings.workers
        self._database = database
        self._model = model
        self._make_engine = make_engine
        self._engine: Engine | None = None
        self._lease = Lease(database, holder, settings.workers.lease, self._drop)
        self._recorder = Recorder(database, settings.workers.checkpoint, self._settle)
        self._suspects = Suspects()
        self._watchdog = Watchdog(model.name, settings.workers.stall)
        self._running: dict[int, asyncio.Task[None]] = {}
        self._alarm = Alarm()
        self._is_serving = False
        self._paused_until = 0.0
        self._refused_rounds = 0
        self._died_at = 0.0
        self._is_in_doubt = False
        self._log = log.bind(replica=name)

    async def run(self) -> None:
        """Serve until cancelled, and then checkpoint and hand back whatever is unfinished."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._lease.keep())
                tasks.create_task(self._recorder.run())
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

    async def _keep_an_engine(self) -> None:
        failed_starts = 0
        while True:
            self._engine = engine = self._make_engine(self._model)
            failed_starts = 0 if await self._start(engine) else failed_starts + 1
            if not failed_starts:
                await self._serve(engine)
            await self._stop_engine()
            await asyncio.sleep(backoff(failed_starts + 1, 0.25, _LONGEST_PAUSE_SECONDS))

    async def _start(self, engine: Engine) -> bool:
        try:
            await engine.start()
            if self._is_in_doubt:
                await self._watchdog.examine(engine)
        except Exception as error:
            cause = explain(error)
            self._log.error("the engine can't start", cause=cause)
            self._lease.report("failed", cause)
            if time.monotonic() - self._died_at > self._rules.lease:
                self._recorder.give_up(self._suspects.release(), as_lost=True)
            return False
        self._log.info("the engine is ready", revision=engine.revision)
        self._is_in_doubt, self._lease.holder.revision = False, engine.revision
        self._lease.report("ready")
        return True

    async def _stop_engine(self) -> None:
        if self._engine:
            await self._engine.stop()
            self._engine = None

    async def _serve(self, engine: Engine) -> None:
        """Return when the engine has died."""
        attempts = Attempts(
            engine=engine,
            lineage=lineage(self._model, engine.revision),
            watchdog=self._watchdog,
            recorder=self._recorder,
            suspects=self._suspects,
            rules=self._rules,
        )
        self._is_serving = True
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._watchdog.watch(engine, self._patience))
                while True:
                    for claim in await self._next_claims(attempts):
                        self._running[claim.token] = tasks.create_task(self._run(attempts, claim))
                    await self._alarm.sleep()
        except* EngineDeadError as deaths:
            self._mourn(attempts, _first_cause(deaths))

    async def _next_claims(self, attempts: Attempts) -> list[Claim]:
        if self._suspects.at_large:
            is_cleared = all(map(self._recorder.has_advanced, self._running))
            return await self._next_suspects(attempts) if is_cleared else []
        await asyncio.sleep(self._paused_until - time.monotonic())
        claims = await keep_trying("claim", lambda: self._top_up(attempts.engine))
        if (left_out := self._suspects.screen(claims)) is None:
            return claims
        # Before a suspect runs, or they would share its next loss.
        self._lease.forget(left_out)
        await keep_trying("heartbeat", self._lease.beat)
        return []

    async def _top_up(self, engine: Engine) -> list[Claim]:
        # A little more than the engine runs, so that a freed slot need not wait for the ledger.
        # No more than that: what is claimed can't be overtaken, or go to another replica.
        cap = self._model.max_in_flight
        level = cap if engine.slots is None else engine.slots + max(1, engine.slots // 8)
        room = min(level - len(self._running), cap - len(self._lease.held))
        if room <= 0 or self._lease.holder.state != "ready" or self._suspects.at_large:
            return []
        claims = await self._lease.claim(room)
        if sum(len(claim.body) for claim in claims) >= GROUP_BYTES:
            self._alarm.ring()
        return claims

    async def _next_suspects(self, attempts: Attempts) -> list[Claim]:
        self._alarm.ring()
        if (group := self._suspects.next_group()) is None:
            return []
        if not self._running:
            await self._watchdog.examine(attempts.engine)
        self._suspects.try_group(has_company=bool(self._running))
        # A server that is not ours can't take this process down with it.
        if group[0].losses >= LOSSES_TO_CONVICT and self._model.engine.type != "openai":
            message = f"{group[0].losses} replicas in a row were lost while they ran this request."
            attempts.fail(group[0], "engine_crashed", message)
            return []
        return [claim for claim in group if claim.token in self._lease.held]

    async def _run(self, attempts: Attempts, claim: Claim) -> None:
        """An attempt that the engine's death cuts short stays in `_running`, for `_mourn`."""
        try:
            await attempts.run(claim)
            self._refused_rounds = 0
        except BusyError as error:
            pause = error.retry_after or backoff(self._refused_rounds + 1, *_BUSY_SECONDS)
            self._paused_until = time.monotonic() + min(pause, _LONGEST_PAUSE_SECONDS)
            self._refused_rounds += len(self._running) == 1
            self._recorder.discard([claim])
            self._lease.hand_back([claim])
        self._running.pop(claim.token, None)
        self._alarm.ring()

    def _mourn(self, attempts: Attempts, cause: str) -> None:
        caught = [claim for token, claim in self._lease.held.items() if token in self._running]
        self._running.clear()
        self._is_serving, self._died_at = False, time.monotonic()
        self._log.error("the engine died", cause=cause, requests=len(caught))
        self._lease.report("starting", cause)
        accused, advanced = [], []
        for claim in caught:
            if self._recorder.has_advanced(claim.token):
                advanced.append(claim)
            elif self._suspects.convicts(claim):
                message = f"This request took the engine down {KILLS_TO_CONVICT} times, alone"
                attempts.fail(claim, "engine_crashed", f"{message}: {cause}")
            else:
                accused.append(claim)
        self._recorder.give_up(self._suspects.narrow(accused, advanced), as_lost=False)
        self._recorder.save_all()
        self._is_in_doubt = self._suspects.at_large

    def _patience(self) -> float | None:
        engine = self._model.engine
        if engine.type == "openai" and self._running and self._suspects.tries_one_alone:
            # Such a server may show no progress, and take minutes on a prompt with nothing wrong.
            return max(self._rules.stall, 0.9 * engine.stall_seconds)
        return self._rules.stall if self._running else None

    def _drop(self, lost: list[Claim]) -> None:
        self._recorder.discard(lost)
        for claim in lost:
            if task := self._running.pop(claim.token, None):
                task.cancel()
        self._alarm.ring()

    def _settle(self, written: list[Claim]) -> None:
        self._lease.forget(written)
        self._alarm.ring()

    def _on_ready(self, subject: str) -> None:
        if subject == self._model.name:
            self._alarm.ring()
        elif subject == str(self._lease.holder.id):
            self._lease.hurry()


def _first_cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error)
