"""Writes a replica's outcomes to the ledger in groups, and holds them through an outage.

A group is whatever gathered during the last write, so an idle replica adds no delay. The buffer is
bounded by `max_in_flight`, because an outcome keeps its claim until it is written.
"""

from collections import deque
from collections.abc import Callable

from queue_service.consumers.pacing import Alarm, keep_trying
from queue_service.ledger import claims, endings
from queue_service.ledger.claims import Claim
from queue_service.ledger.database import GROUP_BYTES, Database
from queue_service.ledger.endings import Ending


class Recorder:
    def __init__(self, database: Database, on_written: Callable[[list[Claim]], None]) -> None:
        self._database = database
        self._on_written = on_written
        self._endings: deque[Ending] = deque()
        self._delays: dict[Claim, float] = {}
        self._alarm = Alarm()

    def end(self, ending: Ending) -> None:
        self._endings.append(ending)
        self._alarm.ring()

    def postpone(self, claim: Claim, seconds: float) -> None:
        self._delays[claim] = seconds
        self._alarm.ring()

    async def run(self) -> None:
        while True:
            await self._alarm.sleep()
            while self._endings or self._delays:
                await self._write_group()

    async def _write_group(self) -> None:
        group, size = [], 0
        while self._endings and size < GROUP_BYTES:
            group.append(self._endings.popleft())
            size += len(group[-1].response or b"")
        delays, self._delays = self._delays, {}
        await keep_trying("results", lambda: endings.finish(self._database, group))
        await keep_trying("results", lambda: claims.postpone(self._database, delays))
        self._on_written([*(ending.claim for ending in group), *delays])
