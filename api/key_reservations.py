"""Drop the reservations of idempotency keys that are no longer needed."""

import asyncio
from contextlib import suppress

from queue_service.api.reads.barrier import Barrier
from queue_service.kafka.connection import KafkaUnavailableError
from queue_service.ledger.db.database import Database, LedgerUnavailableError
from queue_service.ledger.requests import key_reservations
from queue_service.settings import Settings

WRITE_SECONDS = 30
"""By this age, a reservation's request has either reached Kafka or never will."""

_REST_SECONDS = 10
_PATIENCE_SECONDS = 3600


class ReservationSweeper:
    """Deletes reservations once intake has passed their requests. The ledger then has the keys."""

    def __init__(self, settings: Settings, database: Database, barrier: Barrier) -> None:
        self._topics = settings.kafka.api_topics
        self._database = database
        self._barrier = barrier

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_REST_SECONDS)
            # Intake never passes the ends of a topic that has been made anew.
            with suppress(TimeoutError, KafkaUnavailableError, LedgerUnavailableError):
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await self.sweep()

    async def sweep(self) -> None:
        if cutoff := await key_reservations.cutoff(self._database, WRITE_SECONDS):
            ends = await self._barrier.ends()
            ours = {at: end for at, end in ends.items() if at[0] in self._topics}
            while not await self._barrier.is_passed(ours):  # noqa: ASYNC110
                await asyncio.sleep(1)
            await key_reservations.release_before(self._database, cutoff)
