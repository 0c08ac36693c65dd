"""Drop the reservations of idempotency keys that are no longer needed."""

import asyncio

from queue_service.api.reads.barrier import ReadBarrier
from queue_service.base.event_loop import every
from queue_service.kafka.errors import KafkaUnavailableError
from queue_service.ledger.db.database import Database, LedgerUnavailableError
from queue_service.ledger.requests import key_reservations
from queue_service.settings import Settings

WRITE_SECONDS = 30
"""By this age, a reservation's request has either reached Kafka or never will."""

_INTERVAL_SECONDS = 10
_TIMEOUT_SECONDS = 3600


class ReservationSweeper:
    """Deletes reservations once intake has passed their requests. The ledger then has the keys."""

    def __init__(self, settings: Settings, database: Database, barrier: ReadBarrier) -> None:
        self._topics = settings.kafka.api_topics
        self._database = database
        self._barrier = barrier

    async def run(self) -> None:
        errors = (TimeoutError, KafkaUnavailableError, LedgerUnavailableError)
        await every(_INTERVAL_SECONDS, self.sweep, ignore=errors)

    async def sweep(self) -> None:
        if cutoff := await key_reservations.cutoff(self._database, WRITE_SECONDS):
            ends = await self._barrier.ends()
            ours = {at: end for at, end in ends.items() if at[0] in self._topics}
            # Intake never passes the old end offsets of a topic that has been recreated.
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                await self._barrier.wait_until_passed(ours, first=1, cap=1)
            await key_reservations.release_before(self._database, cutoff)
