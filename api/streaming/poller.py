"""Keep an API process's feeds up to date, with queries that all of them share.

A round reads the feeds that a notification has named or that a follower has just joined. Once a
second it reads all feeds, because notifications can be lost and a claim sends none.
"""

import asyncio
import heapq
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from queue_service.api.reads.barrier import ReadBarrier
from queue_service.api.reads.lookup import StatusLookup
from queue_service.api.streaming.feeds import Feed
from queue_service.base import memory
from queue_service.base.event_loop import every, wait_for
from queue_service.base.memory import MemoryBudgetError, MemoryBudgets, Reservations
from queue_service.kafka.errors import KafkaUnavailableError
from queue_service.ledger.db.database import Database, LedgerUnavailableError
from queue_service.ledger.queue import watches
from queue_service.ledger.requests import statuses
from queue_service.protocol import ids

_OUTAGES = (KafkaUnavailableError, LedgerUnavailableError)
_POLL_SECONDS = 1
_MIN_INTERVAL_SECONDS = 0.02
_OUTAGE_SECONDS = 0.25
_WATCH_SECONDS = 30
"""How long replicas keep saving text frequently after the last follower has left."""
_RENEW_SECONDS = 10
_POSITION_SECONDS, _POSITION_GROUP = 2, 500
"""How often queued requests get a new position and ETA, and how many each time (stalest first)."""


@dataclass(slots=True)
class _Round:
    """One read of the ledger, shared by all the callers that wait for it."""

    feeds: set[Feed] = field(default_factory=set)
    wanted: asyncio.Event = field(default_factory=asyncio.Event)
    done: asyncio.Event = field(default_factory=asyncio.Event)
    outage: LedgerUnavailableError | None = None
    left_out: set[Feed] = field(default_factory=set)
    """Feeds that did not fit in this round, and are read in the next."""


class FeedPoller:
    """Holds the feeds that have followers, and polls the ledger for their changes."""

    def __init__(
        self, database: Database, barrier: ReadBarrier, lookup: StatusLookup, budgets: MemoryBudgets
    ) -> None:
        self._budgets = budgets
        self._database = database
        self._barrier = barrier
        self._lookup = lookup
        self._feeds: dict[str, dict[str, Feed]] = {}
        self._watched: set[Feed] = set()
        self._next = _Round()
        self.count = 0
        self.counts: Counter[str] = Counter()
        """The number of followers of each tenant."""
        self.is_stopping = False

    @contextmanager
    def watch(self, tenant: str, request_id: str) -> Iterator[Feed]:
        """Follow a feed.

        Until `refresh`, it may be behind what another process has told a client.
        """
        by_tenant = self._feeds.setdefault(request_id, {})
        if (feed := by_tenant.get(tenant)) is None:
            reservations = Reservations(self._budgets, tenant, is_for_feed=True)
            feed = by_tenant[tenant] = Feed(tenant, request_id, reservations)
        feed.followers += 1
        self.count += 1
        self.counts[tenant] += 1
        try:
            yield feed
        finally:
            feed.followers -= 1
            self.count -= 1
            self.counts[tenant] -= 1
            if not self.counts[tenant]:
                del self.counts[tenant]
            if not feed.followers:
                self._watched.discard(feed)
                del by_tenant[tenant]
                if feed.loading:
                    feed.loading.cancel()
                feed.reservations.release_all()
            if not by_tenant:
                del self._feeds[request_id]

    async def refresh(self, *feeds: Feed) -> None:
        """Wait until the feeds have all that the ledger had at this call, except large answers."""
        waiting = set(feeds)
        while waiting:
            round_ = self._want(waiting)
            await round_.done.wait()
            if round_.outage:
                raise round_.outage.with_traceback(None)
            waiting &= round_.left_out

    async def catch_up(self, feed: Feed) -> None:
        """Like `refresh`, but also wait for a large answer."""
        await self.refresh(feed)
        if feed.loading and (outage := await asyncio.shield(feed.loading)):
            raise outage

    async def update_positions(self, *feeds: Feed) -> None:
        """Update the position and ETA of the feeds that are queued."""
        before = {feed: feed.status for feed in feeds if feed.status and feed.is_queued}
        updated = [
            status | {"position": None, "eta_seconds": None, "paused": False, "paused_reason": None}
            for status in before.values()
        ]
        await self._lookup.add_positions(updated)
        for (feed, old), new in zip(before.items(), updated, strict=True):
            feed.position_updated_at = time.monotonic()
            if feed.status is old:
                feed.update(new)

    def stop(self) -> None:
        """End every stream, because the process is stopping."""
        self.is_stopping = True
        for feed in self._all():
            feed.wake()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(every(_RENEW_SECONDS, self._renew_watches, ignore=_OUTAGES))
            tasks.create_task(every(_POSITION_SECONDS, self._update_stalest_positions))
            tasks.create_task(every(_POLL_SECONDS, self._settle_pending, ignore=_OUTAGES))
            await self._keep_reading()

    def on_change(self, payload: str) -> None:
        """Handle a notification, whose payload lists requests that have new text or have ended."""
        for digits in payload.split(","):
            if by_tenant := self._feeds.get(ids.from_hex(digits)):
                self._want(by_tenant.values())

    def _all(self) -> list[Feed]:
        return [feed for by_tenant in self._feeds.values() for feed in by_tenant.values()]

    def _want(self, feeds: Iterable[Feed]) -> _Round:
        self._next.feeds.update(feeds)
        if self._next.feeds:
            self._next.wanted.set()
        return self._next

    async def _keep_reading(self) -> None:
        next_poll = 0.0
        while True:
            await wait_for(self._next.wanted, next_poll - time.monotonic())
            if time.monotonic() >= next_poll:
                next_poll = time.monotonic() + _POLL_SECONDS
                self._want(self._all())
            round_, self._next = self._next, _Round()
            feeds = [feed for feed in round_.feeds if feed.followers and not feed.loading]
            try:
                round_.left_out = await self._read(feeds)
            except LedgerUnavailableError as error:
                round_.outage = error
            round_.done.set()
            self._want(round_.left_out)
            await asyncio.sleep(_OUTAGE_SECONDS if round_.outage else _MIN_INTERVAL_SECONDS)

    async def _read(self, feeds: list[Feed]) -> set[Feed]:
        """Update the feeds, and return those that did not fit in this round."""
        if not feeds:
            return set()
        found = await watches.read_updates(self._database, [feed.seen for feed in feeds])
        moved: dict[str, list[Feed]] = defaultdict(list)
        for index, news in found.items():
            if news.stage != feeds[index].stage:
                feeds[index].seq = news.seq
                moved[feeds[index].tenant].append(feeds[index])
        # Statuses first, so that no client gets text for a request that still looks queued.
        left_out = set()
        for tenant, group in moved.items():
            left_out |= await self._read_statuses(tenant, group)
        for index, news in found.items():
            if news.part is not None and news.text is None:
                left_out.add(feeds[index])
            elif feeds[index].stage >= 0:
                feeds[index].extend(news)
        new = [f for f in feeds if f.stage >= 0 and f.followers and f not in self._watched]
        await self._save_watches(new, are_new=True)
        self._watched.update(feed for feed in new if feed.followers)
        return left_out

    async def _read_statuses(self, tenant: str, feeds: list[Feed]) -> set[Feed]:
        known = await statuses.brief(self._database, tenant, [feed.id for feed in feeds])
        left_out = set()
        for feed in feeds:
            if feed.id not in known or (status := known[feed.id].status) is None:
                feed.mark_gone()
            elif not statuses.lacks_answer(status):
                feed.update(status)
            elif known[feed.id].answer_bytes <= memory.SMALL_BYTES:
                left_out.add(feed)
            elif feed.followers:
                feed.answer_bytes = known[feed.id].answer_bytes
                feed.loading = asyncio.create_task(self._load_answer(feed))
        return left_out

    async def _load_answer(self, feed: Feed) -> Exception | None:
        """Load a large answer outside the rounds, since it may wait for memory.

        After an outage, a later round starts the load again.
        """
        try:
            with memory.charging(feed.reservations):
                known = (await statuses.known(self._database, feed.tenant, [feed.id])).get(feed.id)
        except (LedgerUnavailableError, MemoryBudgetError) as outage:
            return outage
        finally:
            feed.loading = None
        if known and known.status:
            feed.update(known.status)
        else:
            feed.mark_gone()
        return None

    async def _save_watches(self, feeds: Iterable[Feed], *, are_new: bool) -> None:
        """Create or renew the watches that make replicas save these requests' text frequently."""
        seqs = [feed.seq for feed in feeds if feed.seq is not None and not feed.has_ended]
        await watches.renew(self._database, seqs, _WATCH_SECONDS, are_new=are_new)

    async def _renew_watches(self) -> None:
        await self._save_watches(self._watched, are_new=False)
        await watches.delete_expired(self._database)

    async def _update_stalest_positions(self) -> None:
        queued = (feed for feed in self._all() if feed.is_queued)
        await self.update_positions(
            *heapq.nsmallest(_POSITION_GROUP, queued, key=lambda f: f.position_updated_at)
        )

    async def _settle_pending(self) -> None:
        """Take all pending ids through the read barrier together, and end the unknown ones."""
        pending = [feed for feed in self._all() if feed.status is None]
        if not pending:
            return
        ends = await self._barrier.ends()
        while not await self._barrier.is_passed(ends):
            if not any(feed.followers and feed.status is None for feed in pending):
                return
            await asyncio.sleep(_POLL_SECONDS)
        await self.refresh(*pending)
        for feed in pending:
            if feed.status is None and not feed.answer_bytes:
                feed.mark_gone()
