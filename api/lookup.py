"""Find a request's status, through the read barrier, and wait for it to end."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from queue_service import ids, wording
from queue_service.api.barrier import Barrier
from queue_service.api.waiters import Waiters
from queue_service.envelope import RefusedError
from queue_service.ledger import statuses
from queue_service.ledger.database import Database
from queue_service.status import END_STATES, status_document

_GRACE_SECONDS = 0.5
"""How long a caller who doesn't wait is kept, for intake to settle whether an id exists."""


class Lookup:
    def __init__(self, database: Database, barrier: Barrier, waiters: Waiters) -> None:
        self._database = database
        self._barrier = barrier
        self._waiters = waiters

    async def status(self, tenant: str, request_id: str, wait: float) -> dict[str, Any]:
        if not ids.is_id(request_id):
            raise not_found(request_id)
        until = time.monotonic() + wait
        with self._waiters.watch(request_id) as ended:
            status = await statuses.get(self._database, tenant, request_id)
            if status is None:
                patience = max(until, time.monotonic() + _GRACE_SECONDS)
                status = await self._await_admission(tenant, request_id, ended, patience)
            if status is None:
                return status_document(id=request_id, status="pending")
            if status["status"] in END_STATES or self._is_over(until):
                return status
            await _wait(ended, until - time.monotonic())
        return await statuses.get(self._database, tenant, request_id) or status

    async def _await_admission(
        self, tenant: str, request_id: str, ended: asyncio.Event, until: float
    ) -> dict[str, Any] | None:
        ends = await self._barrier.ends()
        pause = 0.005
        while True:
            passed = await self._barrier.is_passed(ends)
            if status := await statuses.get(self._database, tenant, request_id):
                return status
            if passed:
                raise not_found(request_id)
            if self._is_over(until) or ended.is_set():
                return None
            await _wait(ended, min(pause, until - time.monotonic()))
            pause = min(2 * pause, 1)

    def _is_over(self, until: float) -> bool:
        return self._waiters.dismissed or time.monotonic() >= until


def not_found(request_id: str) -> RefusedError:
    message = f"No request has the id {wording.quoted(request_id)}."
    return RefusedError("request_not_found", message, http_status=404)


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
