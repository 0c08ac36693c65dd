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
from queue_service.consumers.attempts import attempt, explain
from queue_service.consumers.lease import Lease
from queue_service.consumers.pacing import POLL_SECONDS, Alarm, keep_trying
from queue_service.consumers.recorder import Recorder
from queue_service.consumers.suspects import KILLS_TO_CONVICT, Suspects
from queue_service.engines import create_engine
from queue_service.engines.protocol import BusyError, Engine, EngineDeadError
from queue_service.ledger import signals
from queue_service.ledger.claims import Claim, Holder
from queue_service.ledger.database import GROUP_BYTES, Database
from queue_service.ledger.endings import Ending
from queue_service.settings import ModelSettings, Settings

_BUSY_SECONDS = 0.25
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
        self._lease = Lease(database, holder, settings.workers.lease, self._drop)
        self._recorder = Recorder(database, self._settle)
        self._suspects = Suspects()
        self._running: dict[int, asyncio.Task[None]] = {}
        self._alarm = Alarm()
        self._paused_until = 0.0
        self._log = log.bind(replica=name)

    async def run(self) -> None:
        """Serve until cancelled, and then hand back whatever is unfinished."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._lease.keep())
                tasks.create_task(self._recorder.run())
                tasks.create_task(signals.listen(self._database, signals.READY, self._on_ready))
                await self._keep_an_engine()
        finally:
            await self._lease.end()

    async def drain(self) -> None:
        """Claim no more, and give the requests that are held some time to end."""
        self._lease.report("draining")
        with suppress(TimeoutError):
            async with asyncio.timeout(self._rules.drain):
                while self._lease.held:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)

    async def _keep_an_engine(self) -> None:
        failed_starts = 0
        while True:
            engine = self._make_engine(self._model)
            try:
                failed_starts = 0 if await self._start(engine) else failed_starts + 1
                if not failed_starts:
                    await self._serve(engine)
            finally:
                await engine.stop()
            await asyncio.sleep(backoff(failed_starts + 1, 0.25, _LONGEST_PAUSE_SECONDS))

    async def _start(self, engine: Engine) -> bool:
        try:
            await engine.start()
        except Exception as error:
            cause = explain(error)
            self._log.error("the engine can't start", cause=cause)
            self._lease.hand_back(self._suspects.release())
            self._lease.report("failed", cause)
            return False
        self._log.info("the engine is ready", revision=engine.revision)
        self._lease.holder.revision = engine.revision
        self._lease.report("ready")
        return True

    async def _serve(self, engine: Engine) -> None:
        """Return when the engine has died."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(_watch(engine))
                while True:
                    for claim in await self._next_claims(engine):
                        self._running[claim.token] = tasks.create_task(self._run(engine, claim))
                    await self._alarm.sleep()
        except* EngineDeadError as deaths:
            self._mourn(engine, str(deaths.exceptions[0]))

    async def _next_claims(self, engine: Engine) -> list[Claim]:
        if self._suspects.at_large:
            if self._running:
                return []
            if group := self._suspects.next_group():
                self._alarm.ring()
                return [claim for claim in group if claim.token in self._lease.held]
        await asyncio.sleep(self._paused_until - time.monotonic())
        return await keep_trying("claim", lambda: self._top_up(engine))

    async def _top_up(self, engine: Engine) -> list[Claim]:
        # A little more than the engine runs, so that a freed slot need not wait for the ledger.
        # No more than that: what is claimed can't be overtaken, or go to another replica.
        cap = self._model.max_in_flight
        level = cap if engine.slots is None else engine.slots + max(1, engine.slots // 8)
        room = min(level - len(self._running), cap - len(self._lease.held))
        if room <= 0 or self._lease.holder.state != "ready":
            return []
        claims = await self._lease.claim(room)
        if sum(len(claim.body) for claim in claims) >= GROUP_BYTES:
            self._alarm.ring()
        return claims

    async def _run(self, engine: Engine, claim: Claim) -> None:
        """An attempt that the engine's death cuts short stays in `_running`, for `_mourn`."""
        try:
            await attempt(engine, claim, self._recorder, self._rules)
        except BusyError as error:
            pause = min(error.retry_after or _BUSY_SECONDS, _LONGEST_PAUSE_SECONDS)
            self._paused_until = time.monotonic() + pause
            self._lease.hand_back([claim])
        self._running.pop(claim.token, None)
        self._alarm.ring()

    def _mourn(self, engine: Engine, cause: str) -> None:
        caught = [claim for token, claim in self._lease.held.items() if token in self._running]
        self._running.clear()
        self._log.error("the engine died", cause=cause, requests=len(caught))
        self._lease.report("starting", cause)
        if culprit := self._suspects.caught(caught):
            message = f"This request crashed the engine {KILLS_TO_CONVICT} times, alone: {cause}"
            self._recorder.end(Ending(culprit, engine.revision, None, "engine_crashed", message))

    def _drop(self, lost: list[Claim]) -> None:
        for claim in lost:
            if task := self._running.pop(claim.token, None):
                task.cancel()
        self._alarm.ring()

    def _settle(self, written: list[Claim]) -> None:
        self._lease.forget(written)
        self._alarm.ring()

    def _on_ready(self, model: str) -> None:
        if model == self._model.name:
            self._alarm.ring()


async def _watch(engine: Engine) -> None:
    """Raises when the engine dies, which an idle replica would not otherwise notice."""
    while True:
        await asyncio.sleep(POLL_SECONDS)
        await engine.load()
