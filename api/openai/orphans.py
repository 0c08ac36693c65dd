"""Cancel the requests of synchronous calls whose callers have gone, retrying through outages."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field

import structlog

from queue_service.base.event_loop import wait_for
from queue_service.ledger.db.database import Database, LedgerUnavailableError
from queue_service.ledger.requests import cancellation

MAX_ORPHANS = 100_000
"""The most cancels that may wait in one process. Further requests are left to run."""
CANCEL_SECONDS = 600
"""How long a cancel is retried while Postgres is down."""
PATIENCE_SECONDS = 3
"""How long a cancel may delay the reply. It is shorter than the graceful shutdown timeout."""

_AT_ONCE = 4
"""Half of the default pool, so that mass disconnects don't starve the remaining calls."""
_OUTAGE_REST_SECONDS = 0.5

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class _Orphan:
    tenant: str
    request_id: str
    until: float
    settled: asyncio.Event = field(default_factory=asyncio.Event)


class Orphans:
    """A queue of cancels, which background tasks carry out."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: asyncio.Queue[_Orphan] = asyncio.Queue()
        self._unsettled = 0

    async def cancel(self, tenant: str, request_id: str) -> None:
        """Queue a cancel and wait briefly. It still happens if this times out or is cancelled."""
        if self._unsettled >= MAX_ORPHANS:
            _log_left_running(request_id=request_id)
            return
        orphan = _Orphan(tenant, request_id, time.monotonic() + CANCEL_SECONDS)
        self._unsettled += 1
        self._waiting.put_nowait(orphan)
        await wait_for(orphan.settled, PATIENCE_SECONDS)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(_AT_ONCE):
                    tasks.create_task(self._keep_cancelling())
        finally:
            if self._unsettled:
                _log_left_running(count=self._unsettled)

    async def _keep_cancelling(self) -> None:
        while True:
            orphan = await self._waiting.get()
            await self._cancel(orphan)
            self._unsettled -= 1
            orphan.settled.set()

    async def _cancel(self, orphan: _Orphan) -> None:
        while time.monotonic() < orphan.until:
            with suppress(LedgerUnavailableError):
                return await cancellation.cancel(self._database, orphan.tenant, orphan.request_id)
            await asyncio.sleep(_OUTAGE_REST_SECONDS)
        return _log_left_running(request_id=orphan.request_id)


def _log_left_running(**which: object) -> None:
    log.warning("a request whose caller left could not be cancelled", **which)
