"""Cancel the requests of synchronous calls whose callers have gone, retrying through outages."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field

import structlog

from queue_service.base.event_loop import wait_for
from queue_service.ledger.db.database import Database, LedgerUnavailableError
from queue_service.ledger.requests import cancellation

MAX_PENDING_CANCELS = 100_000
"""The most cancels that may wait in one process. Further requests are left to run."""
CANCEL_SECONDS = 600
"""How long a cancel is retried while Postgres is down."""
WAIT_SECONDS = 3
"""How long a cancel may delay the reply. It is shorter than the graceful shutdown timeout."""

_CONCURRENCY = 4
"""Half of the default pool, so that mass disconnects don't starve the remaining calls."""
_OUTAGE_RETRY_SECONDS = 0.5

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class _Cancel:
    tenant: str
    request_id: str
    until: float
    done: asyncio.Event = field(default_factory=asyncio.Event)


class AbandonedRequests:
    """A queue of cancels, which background tasks carry out."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: asyncio.Queue[_Cancel] = asyncio.Queue()
        self._pending = 0

    async def cancel(self, tenant: str, request_id: str) -> None:
        """Queue a cancel and wait briefly. It still happens if this times out or is cancelled."""
        if self._pending >= MAX_PENDING_CANCELS:
            _log_left_running(request_id=request_id)
            return
        cancel = _Cancel(tenant, request_id, time.monotonic() + CANCEL_SECONDS)
        self._pending += 1
        self._waiting.put_nowait(cancel)
        await wait_for(cancel.done, WAIT_SECONDS)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(_CONCURRENCY):
                    tasks.create_task(self._keep_cancelling())
        finally:
            if self._pending:
                _log_left_running(count=self._pending)

    async def _keep_cancelling(self) -> None:
        while True:
            cancel = await self._waiting.get()
            await self._cancel(cancel)
            self._pending -= 1
            cancel.done.set()

    async def _cancel(self, cancel: _Cancel) -> None:
        while time.monotonic() < cancel.until:
            with suppress(LedgerUnavailableError):
                return await cancellation.cancel(self._database, cancel.tenant, cancel.request_id)
            await asyncio.sleep(_OUTAGE_RETRY_SECONDS)
        return _log_left_running(request_id=cancel.request_id)


def _log_left_running(**which: object) -> None:
    log.warning("a request whose caller left could not be cancelled", **which)
