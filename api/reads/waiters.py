"""Wake the callers that wait for a request to end. They hold no Postgres connection meanwhile."""

import asyncio
import time
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from queue_service.base.event_loop import every
from queue_service.ledger.db.database import Database, LedgerUnavailableError
from queue_service.ledger.requests import statuses
from queue_service.protocol import ids

_POLL_SECONDS = 2
_NEW_SECONDS = 0.5


class Waiters:
    """The calls that are waiting, by request id. A poll makes up for lost notifications."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._events: dict[str, set[asyncio.Event]] = defaultdict(set)
        self._new: OrderedDict[str, tuple[str, float]] = OrderedDict()
        self.is_stopping = False

    def expect(self, tenant: str, request_id: str) -> None:
        """Note a request before it is written to Kafka, so that its end can't go unnoticed."""
        now = time.monotonic()
        while self._new and next(iter(self._new.values()))[1] < now:
            self._new.popitem(last=False)
        self._new[request_id] = (tenant, now + _NEW_SECONDS)

    def is_new(self, tenant: str, request_id: str) -> bool:
        """Whether this process has just accepted the request, and has not heard of its end.

        A caller that will wait anyway then needs no first read.
        """
        its_tenant, until = self._new.get(request_id, (None, 0))
        return its_tenant == tenant and time.monotonic() < until

    @contextmanager
    def watch(self, request_id: str) -> Iterator[asyncio.Event]:
        """Yield an event that is set when the request ends or is erased. Watch first, then read."""
        event = asyncio.Event()
        self._events[request_id].add(event)
        try:
            yield event
        finally:
            self._events[request_id].discard(event)
            if not self._events[request_id]:
                del self._events[request_id]

    def stop(self) -> None:
        """Wake every caller to reply with the current status, because the process is stopping."""
        self.is_stopping = True
        self._wake(self._events)

    async def run(self) -> None:
        await every(_POLL_SECONDS, self._poll, ignore=(LedgerUnavailableError,))

    def on_ended(self, payload: str) -> None:
        """Handle a notification, whose payload lists the requests that have ended."""
        self._wake(map(ids.from_hex, payload.split(",")))

    async def _poll(self) -> None:
        if self._events:
            self._wake(await statuses.ended_among(self._database, self._events))

    def _wake(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self._new.pop(request_id, None)
            for event in self._events.get(request_id, ()):
                event.set()
