"""Enforce each tenant's limit on unfinished requests without a query for each submit.

A tenant's backlog is the ledger's count plus the requests that this process has accepted and intake
has not admitted yet. One statement reads both the counts and which of those ids have been admitted,
so no request is counted twice. Processes don't know of each other's unadmitted requests, so each of
several can fill the room that was left at its last refresh.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from queue_service.api.overflow import UnadmittedCalls
from queue_service.api.reads.barrier import ReadBarrier
from queue_service.base.event_loop import every, wait_for
from queue_service.kafka.errors import KafkaUnavailableError
from queue_service.ledger.db.database import Database, LedgerUnavailableError
from queue_service.ledger.queue import counters
from queue_service.protocol.envelope import RefusedError
from queue_service.protocol.failures import QUEUE_FULL
from queue_service.protocol.request import Request
from queue_service.settings.live import LiveSettings

_REFRESH_SECONDS, _MAX_REFRESH_SECONDS = 0.25, 2
_MIN_REFRESH_SECONDS = 0.05
_IDS_PER_SECOND = 4000
"""When intake is far behind, a refresh asks about many ids, so periodic refreshes slow down."""
_IDLE_REFRESH_SECONDS = 15
"""With no submits, the counts are only kept for an outage of Postgres."""
_MAX_ADMITTED_PER_SECOND = 50_000
"""More than a ledger can admit. It bounds how far an idle process's counts have fallen behind."""
_TIMEOUT_SECONDS = 0.5
_WRITE_OFF_SECONDS = 10
_EXACT_IDS = 500
"""Up to about this many ids are tracked one by one. Beyond that, ids are grouped."""


class Unadmitted:
    """One tenant's requests that this process has accepted and the ledger does not have yet."""

    def __init__(self) -> None:
        self.writing: set[str] = set()
        self.calls = UnadmittedCalls()
        self._weights: dict[str, int] = {}
        self._written = 0

    def __len__(self) -> int:
        return len(self.writing) + self._written

    def __contains__(self, request_id: str) -> bool:
        return request_id in self.writing or request_id in self._weights

    @property
    def written(self) -> list[str]:
        return list(self._weights)

    @property
    def awaited(self) -> set[str]:
        """The ids to look for in the ledger."""
        return {*self.writing, *self._weights, *self.calls.request_ids}

    def confirm(self, request_id: str) -> None:
        """Record that Kafka has stored the request.

        When intake is far behind, one id also stands for a few before it, so that ten million
        requests take about 6,000 entries.
        """
        if request_id in self.writing:
            self.writing.remove(request_id)
            is_light = (
                next(reversed(self._weights.values()), _EXACT_IDS) < self._written // _EXACT_IDS
            )
            self._weights[request_id] = 1 + (self._weights.popitem()[1] if is_light else 0)
            self._written += 1

    def discard(self, request_id: str) -> None:
        self.writing.discard(request_id)
        self.calls.discard(request_id)
        self._written -= self._weights.pop(request_id, 0)


class BacklogLimiter:
    """Grants or refuses room for new requests under the setting `max_queued`."""

    def __init__(self, live: LiveSettings, database: Database, barrier: ReadBarrier) -> None:
        self._live = live
        self._database = database
        self._barrier = barrier
        self._counts: dict[str, int] | None = None
        self._unadmitted: dict[str, Unadmitted] = defaultdict(Unadmitted)
        self._ledger_is_down = False
        self._refresh_wanted = asyncio.Event()
        self._next_refresh = asyncio.Event()
        self._submitted = asyncio.Event()
        self._idle_since: float | None = None

    def unadmitted_among(self, tenant: str, request_ids: Iterable[str]) -> set[str]:
        return {i for i in request_ids if i in self._unadmitted[tenant]}

    def overflows(self, tenant: str, requests: Sequence[Request]) -> bool:
        """Count a call that is about to be written, and return whether it overflows."""
        return self._unadmitted[tenant].calls.add(requests)

    async def refresh_if_full(self, tenant: str, count: int) -> None:
        """Refresh the counts if they may leave no room, so that no decision rests on stale ones.

        Concurrent callers share one refresh.
        """
        self._submitted.set()
        idle_seconds = time.monotonic() - self._idle_since if self._idle_since else 0
        unseen = idle_seconds * _MAX_ADMITTED_PER_SECOND
        if (
            count
            and not self._ledger_is_down
            and (self._counts is None or self._room(tenant) < count + unseen)
        ):
            self._refresh_wanted.set()
            await wait_for(self._next_refresh, _TIMEOUT_SECONDS)

    @contextmanager
    def reserve(self, tenant: str, request_ids: Sequence[str]) -> Iterator[set[str]]:
        """Yield the ids that fit. An id that is not confirmed in the block releases its room."""
        unadmitted, repeats = self._unadmitted[tenant], self.unadmitted_among(tenant, request_ids)
        granted = [i for i in request_ids if i not in repeats][: self._room(tenant)]
        unadmitted.writing.update(granted)
        try:
            yield repeats.union(granted)
        finally:
            for unconfirmed in unadmitted.writing.intersection(granted):
                unadmitted.discard(unconfirmed)

    def confirm(self, tenant: str, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self._unadmitted[tenant].confirm(request_id)

    def refusal(self, tenant: str) -> RefusedError:
        message = (
            f"This tenant has reached its limit of {self._live.current.tenant(tenant).max_queued} "
            f"unfinished requests (the setting tenants.{tenant}.max_queued). "
            "Submit again when some have ended."
        )
        return RefusedError(QUEUE_FULL, message, http_status=429)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            outages = (KafkaUnavailableError, LedgerUnavailableError)
            tasks.create_task(every(_WRITE_OFF_SECONDS, self._write_off, ignore=outages))
            while True:
                await self._refresh()
                await asyncio.sleep(_MIN_REFRESH_SECONDS)
                await self._sleep_while_idle()
                await wait_for(self._refresh_wanted, self._interval() - _MIN_REFRESH_SECONDS)

    async def _sleep_while_idle(self) -> None:
        is_busy = self._submitted.is_set() or any(self._unadmitted.values())
        if not (is_busy or self._ledger_is_down):
            self._idle_since = time.monotonic()
            await wait_for(self._submitted, _IDLE_REFRESH_SECONDS)

    def _interval(self) -> float:
        awaited = (
            0 if self._ledger_is_down else sum(len(u.written) for u in self._unadmitted.values())
        )
        return min(max(awaited / _IDS_PER_SECOND, _REFRESH_SECONDS), _MAX_REFRESH_SECONDS)

    def _room(self, tenant: str) -> int:
        backlog = (self._counts or {}).get(tenant, 0) + len(self._unadmitted[tenant])
        return max(self._live.current.tenant(tenant).max_queued - backlog, 0)

    async def _refresh(self) -> None:
        self._refresh_wanted.clear()
        self._submitted.clear()
        done, self._next_refresh = self._next_refresh, asyncio.Event()
        awaited = [i for u in self._unadmitted.values() for i in u.awaited]
        try:
            self._counts, arrived = await counters.unfinished_and_arrived(self._database, awaited)
        except LedgerUnavailableError:
            self._ledger_is_down = True
        else:
            self._ledger_is_down, self._idle_since = False, None
            for tenant, request_id in arrived:
                self._unadmitted[tenant].discard(request_id)
        done.set()

    async def _write_off(self) -> None:
        """Stop counting ids that intake has passed but never admitted, as when Kafka lost them."""
        written = {t: u.awaited - u.writing for t, u in self._unadmitted.items() if u.written}
        if not written:
            return
        topics = self._live.current.kafka.api_topics
        ends = {at: end for at, end in (await self._barrier.ends()).items() if at[0] in topics}
        await asyncio.sleep(_WRITE_OFF_SECONDS)
        if await self._barrier.is_passed(ends):
            for tenant, request_ids in written.items():
                for request_id in request_ids:
                    self._unadmitted[tenant].discard(request_id)
