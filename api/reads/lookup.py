"""Find a request's status, through the read barrier, and wait for it to end."""

import asyncio
import time
from typing import Any

from queue_service.api.limits import TenantLimits
from queue_service.api.reads.barrier import ReadBarrier
from queue_service.api.reads.positions import QueuePositions
from queue_service.api.reads.waiters import Waiters
from queue_service.base import wording
from queue_service.base.event_loop import wait_for
from queue_service.ledger.db.database import Database
from queue_service.ledger.requests import statuses
from queue_service.protocol import ids
from queue_service.protocol.envelope import RefusedError
from queue_service.protocol.status import END_STATES, status_document

_GRACE_SECONDS = 0.5
"""How long a call without `wait` is held while intake settles whether an id exists."""
_QUICK_END_SECONDS = 0.1


class ErasedError(RefusedError):
    """The request existed and has been erased. Callers get a 404."""

    def __init__(self, request_id: str) -> None:
        message = f"{request_id} was erased, by its tenant or at the end of its retention."
        super().__init__("request_not_found", message, http_status=404)


class StatusLookup:
    """Reads statuses. An id that the ledger lacks is `pending` or a 404, as the barrier decides."""

    def __init__(
        self, database: Database, barrier: ReadBarrier, waiters: Waiters, limits: TenantLimits
    ) -> None:
        self._database = database
        self._barrier = barrier
        self._waiters = waiters
        self._limits = limits
        self._positions = QueuePositions(database)

    async def add_positions(self, statuses: list[dict[str, Any]]) -> None:
        """Set `position`, `eta_seconds` and `paused` in the queued statuses. It never raises."""
        await self._positions.add(statuses)
        for status in statuses:
            if status["paused"] and (reason := self._limits.why_held(status["tenant"])):
                status["paused_reason"] = reason

    async def status(self, tenant: str, request_id: str, wait: float = 0) -> dict[str, Any]:
        """The full status, after waiting up to `wait` seconds for the request to end."""
        status = await self.brief_status(tenant, request_id, wait)
        return await self.with_answer(tenant, status)

    async def brief_status(self, tenant: str, request_id: str, wait: float = 0) -> dict[str, Any]:
        """Like `status`, but without a large answer, so that it never waits for memory."""
        if not ids.is_id(request_id):
            raise not_found(request_id)
        until = time.monotonic() + wait
        with self._waiters.watch(request_id) as ended:
            is_new = wait and self._waiters.is_new(tenant, request_id)
            status = None if is_new else await self._read(tenant, request_id)
            if status is None:
                status = await self._await_quick_end(tenant, request_id, ended, until)
            if status is None:
                deadline = max(until, time.monotonic() + _GRACE_SECONDS)
                status = await self._await_admission(tenant, request_id, ended, deadline)
            if status is None:
                return status_document(id=request_id, status="pending")
            if status["status"] in END_STATES or self._is_over(until):
                return status
            await wait_for(ended, until - time.monotonic())
        if (status := await self._read(tenant, request_id)) is None:
            raise ErasedError(request_id)
        return status

    async def after_submit(
        self, tenant: str, request_id: str, wait: float
    ) -> dict[str, Any] | None:
        """Like `status`, for a request known to be accepted, which needs no barrier.

        Returns None if it is still not in the ledger.
        """
        until, status = time.monotonic() + wait, None
        with self._waiters.watch(request_id) as ended:
            if not self._waiters.is_new(tenant, request_id) or self._is_over(until):
                status = await self._read(tenant, request_id)
            while not (status and status["status"] in END_STATES) and not self._is_over(until):
                await wait_for(ended, until - time.monotonic())
                ended.clear()
                status = await self._read(tenant, request_id)
        return status and await self.with_answer(tenant, status)

    async def in_ledger(self, tenant: str, request_id: str) -> dict[str, Any] | None:
        """The status, without the barrier. Raises `ErasedError` if the id has a tombstone."""
        status = await self._read(tenant, request_id)
        return status and await self.with_answer(tenant, status)

    async def _read(self, tenant: str, request_id: str) -> dict[str, Any] | None:
        known = (await statuses.brief(self._database, tenant, [request_id])).get(request_id)
        if known and known.status is None:
            raise ErasedError(request_id)
        return known.status if known else None

    async def with_answer(self, tenant: str, status: dict[str, Any]) -> dict[str, Any]:
        """Add the answer to a brief status, once there is memory for it."""
        if not statuses.lacks_answer(status):
            return status
        known = (await statuses.known(self._database, tenant, [status["id"]])).get(status["id"])
        if known is None or known.status is None:
            raise ErasedError(status["id"])
        return known.status

    async def _await_quick_end(
        self, tenant: str, request_id: str, ended: asyncio.Event, until: float
    ) -> dict[str, Any] | None:
        """Wait briefly without the barrier, which would slow a wait right after a submit."""
        until = min(until, time.monotonic() + _QUICK_END_SECONDS)
        # Keep waiting after a wakeup for another tenant's request: an early reply would reveal it.
        while not self._is_over(until):
            await wait_for(ended, until - time.monotonic())
            ended.clear()
            if status := await self._read(tenant, request_id):
                return status
        return None

    async def _await_admission(
        self, tenant: str, request_id: str, ended: asyncio.Event, until: float
    ) -> dict[str, Any] | None:
        ends = await self._barrier.ends()
        delay = 0.005
        while True:
            passed = await self._barrier.is_passed(ends)
            # The wakeup may be for another tenant's request, which an early reply would reveal.
            ended.clear()
            if status := await self._read(tenant, request_id):
                return status
            if passed:
                raise not_found(request_id)
            if self._is_over(until):
                return None
            await wait_for(ended, min(delay, until - time.monotonic()))
            delay = min(2 * delay, 1)

    def _is_over(self, until: float) -> bool:
        return self._waiters.is_stopping or time.monotonic() >= until


def not_found(request_id: str) -> RefusedError:
    message = f"No request has the id {wording.quoted(request_id)}."
    return RefusedError("request_not_found", message, http_status=404)
