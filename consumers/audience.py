"""Which of a replica's requests somebody is watching."""

import asyncio
from collections.abc import Callable, Collection

from queue_service.consumers.pacing import Alarm, keep_trying
from queue_service.ledger import watches
from queue_service.ledger.database import Database

_REST_SECONDS = 0.1
"""The least time between two readings, however many claims and watches begin."""


class Audience:
    def __init__(
        self,
        database: Database,
        running: Callable[[], Collection[int]],
        on_watched: Callable[[], None],
    ) -> None:
        self.watched: set[int] = set()
        self._database = database
        self._running = running
        self._on_watched = on_watched
        self._is_anyone = False
        self._alarm = Alarm()

    def notice_watch(self) -> None:
        self._alarm.ring()

    def notice_claim(self) -> None:
        """Its watch may have begun in the queue. While nobody watches anything, this is free."""
        if self._is_anyone:
            self._alarm.ring()

    async def run(self) -> None:
        while True:
            await keep_trying("watches", self._read)
            await asyncio.sleep(_REST_SECONDS)
            await self._alarm.sleep()

    async def _read(self) -> None:
        asked = set(self._running())
        self.watched, self._is_anyone = await watches.among(self._database, asked)
        if not asked.issuperset(self._running()):
            self.notice_claim()
        if self.watched:
            self._on_watched()
