"""Keep a replica's engine supplied with claims."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Mapping

import structlog

from queue_service.base.backoff import backoff
from queue_service.consumers.periodic import POLL_SECONDS, Wakeup, retry
from queue_service.consumers.replica.claiming import fills_a_group
from queue_service.consumers.replica.completer import Completer
from queue_service.consumers.replica.concurrency import LONGEST_PAUSE_SECONDS
from queue_service.consumers.replica.engine_slots import EngineSlots
from queue_service.consumers.replica.executor import Executor
from queue_service.consumers.replica.isolation import (
    CRASHES_TO_FAIL,
    LOSSES_TO_FAIL,
    PoisonIsolation,
)
from queue_service.consumers.replica.lease import Lease
from queue_service.consumers.replica.output import model_fingerprint
from queue_service.consumers.replica.permits import Permit
from queue_service.consumers.replica.server_lock import ServerLock
from queue_service.consumers.replica.watchdog import Watchdog
from queue_service.engines.protocol import BusyError, Engine, EngineDeadError, Load
from queue_service.ledger.queue.claims import Claim
from queue_service.settings import ModelSettings
from queue_service.settings.service import WorkerSettings

_REFUSALS_TO_SET_ASIDE = 2
_ASIDE_SECONDS = (1, 8)
"""The first and the longest time for which a request is set aside."""
_REMEMBERED_REFUSALS = 4096
_GRACE_SECONDS = 0.03
"""A full replica leaves an urgent request this long to peers that may have a free slot."""
_RECHECK_SECONDS = 0.1
"""How often a full replica checks whether a waiting tenant has fallen far enough behind."""

log = structlog.get_logger()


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
        self._slots = self._new_slots(None)
        self._urgent_since: float | None = None
        self._looked_at = self._next_look = 0.0
        self._refusals: OrderedDict[int, int] = OrderedDict()

    async def run(self, engine: Engine, adapter_revisions: Mapping[str, str]) -> str:
        """Keep the engine full until it dies, and return the cause."""
        self._slots = self._new_slots(engine.slots)
        executor = Executor(
            engine=engine,
            model_fingerprint=model_fingerprint(self._model, engine.revision),
            adapter_revisions=adapter_revisions,
            watchdog=self._watchdog,
            completer=self._completer,
            isolation=self._isolation,
            scheduler=self._lease.claimant.scheduler,
            rules=self._rules,
            is_remote=self._model.engine.type == "openai",
            on_first_output=self._slots.start,
        )
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._watchdog.watch(engine, self._stall_timeout, self))
                tasks.create_task(self._slots.run(engine.load))
                while True:
                    self._looked_at = time.monotonic()
                    are_suspects = self._isolation.is_searching
                    claims = await self._next_claims(executor)
                    for claim, permit in self._slots.add(claims, are_suspects=are_suspects):
                        attempt = tasks.create_task(self._attempt(executor, claim, permit))
                        self._running[claim.token] = attempt
                    await self._wakeup.sleep(self._pause())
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
            self._slots.remove(claim.token)
            if task := self._running.pop(claim.token, None):
                task.cancel()
        self._wakeup.wake()

    def wants_reading(self) -> bool:
        return self._slots.wants_reading()

    def read(self, load: Load) -> None:
        # Suspects run in groups of a fixed size, which says nothing about the engine's capacity.
        if not self._isolation.is_searching:
            self._slots.read(load)

    def _new_slots(self, slots: int | None) -> EngineSlots:
        return EngineSlots(
            self._model.max_in_flight,
            slots,
            lease=self._lease,
            completer=self._completer,
            on_room=self._wakeup.wake,
            on_unwanted=self._hand_back,
        )

    def _hand_back(self, unwanted: list[Claim]) -> None:
        for claim in unwanted:
            self._lease.claimant.scheduler.waive_prompt(claim.token)
        self.drop(unwanted)
        self._completer.hand_back(unwanted)

    def _pause(self) -> float:
        now, claimant = time.monotonic(), self._lease.claimant
        due = (self._slots.limit.paused_until, self._next_look, claimant.deferred_until)
        return min([POLL_SECONDS, *(at - now for at in due if at > self._looked_at)])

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
        if self._lease.holder.state != "ready" or self._isolation.is_searching:
            return []
        if (count := self._slots.room()) <= 0:
            return await self._claim_urgent()
        self._urgent_since = None
        claims = await self._lease.claim(count, self._slots.prefill_room())
        if len(claims) == count:
            self._slots.limit.on_filled()
        if len(claims) == count or fills_a_group(claims):
            self._wakeup.wake()
        return claims

    async def _claim_urgent(self) -> list[Claim]:
        """Claim beyond the limit, for a share that may preempt others."""
        claimant = self._lease.claimant
        await claimant.refresh()
        since, self._urgent_since, now = self._urgent_since, None, time.monotonic()
        if (share := claimant.scheduler.next_share()) is None:
            return []
        count, any_tenant = self._slots.room_for(share)
        if count <= 0:
            if self._slots.has_rival(share):
                self._next_look = now + _RECHECK_SECONDS
            return []
        self._urgent_since = since or now
        if claimant.order.has_peers and now < self._urgent_since + _GRACE_SECONDS:
            self._next_look = self._urgent_since + _GRACE_SECONDS
            return []
        room = self._slots.prefill_room()._replace(only=share, any_tenant=any_tenant)
        if claims := await self._lease.claim(count, room):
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

    async def _attempt(self, executor: Executor, claim: Claim, permit: Permit) -> None:
        """Run one attempt. If the engine dies, it stays in `_running` for `_on_engine_death`."""
        try:
            await executor.run(claim, permit)
            self._slots.limit.on_ended(time.monotonic())
        except BusyError as error:
            await self._on_refused(claim, error.retry_after)
            self._completer.discard([claim])
            self._lease.hand_back([claim])
        self._running.pop(claim.token, None)
        self._slots.remove(claim.token)
        self._wakeup.wake()

    async def _on_refused(self, claim: Claim, retry_after: float | None) -> None:
        """Lower the limit, or delay a request that the server keeps refusing, perhaps for its size.

        If that request were handed back at once, it would be first in the queue and take every free
        slot.
        """
        now, others = time.monotonic(), max(self._slots.in_engine - 1, 0)
        # Count a refusal only while the limit is held. Otherwise it just answers a probe for more.
        count = self._refusals.pop(claim.seq, 0) + (now < self._slots.limit.held_until)
        self._refusals[claim.seq] = count
        if len(self._refusals) > _REMEMBERED_REFUSALS:
            self._refusals.popitem(last=False)
        if others and count >= _REFUSALS_TO_SET_ASIDE:
            pause = retry_after or backoff(count - 1, *_ASIDE_SECONDS)
            await asyncio.sleep(min(pause, LONGEST_PAUSE_SECONDS))
        else:
            self._slots.limit.on_refused(others, retry_after, now)

    def _on_engine_death(self, executor: Executor, cause: str) -> None:
        """Sort the interrupted requests into cleared, suspect and poison."""
        held = [claim for token, claim in self._lease.held.items() if token in self._running]
        caught = [claim for claim in held if self._slots.is_in_engine(claim.token)]
        self._hand_back([claim for claim in held if not self._slots.is_in_engine(claim.token)])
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
