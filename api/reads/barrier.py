"""The read barrier, by which a 202 is never followed by a 404.

A request is accepted once Kafka has it, and reaches the ledger a little later, or much later if
intake is down. In between, the ledger can't tell its id from one that never existed. The log can:
whatever was accepted before a question lies before the end of the log as it is after the question.
So when the ledger lacks an id, we ask Kafka for the ends of the intake partitions, and compare them
with intake's positions. Intake stores a position in the transaction that admits the requests before
it. If the positions have passed those ends, and the ledger *then* still lacks the id, it was never
accepted. Until they have, the honest answer is `pending`; if either side can't be asked, it is 503.

The order matters twice. The ends must be read after the question came, so a survey that is already
under way can't be shared, only the next one. And the id must be looked up after the positions.

The topics under `sources` stand outside the barrier. Nobody is told the id of their records before
the ledger has it, so there is no promise to keep. One that is missing, paused or far behind
therefore changes no answer, even for its own tenant.
"""

import asyncio
from collections.abc import Mapping

from queue_service.kafka.topics import Surveyor
from queue_service.ledger.db.database import Database
from queue_service.ledger.queue.admission import read_positions
from queue_service.protocol.offsets import Partition, Position

Ends = Mapping[Partition, Position]


class Barrier:
    def __init__(self, surveyor: Surveyor, database: Database) -> None:
        self._surveyor = surveyor
        self._database = database
        self._one_at_a_time = asyncio.Lock()
        self._next: asyncio.Task[Ends] | None = None

    async def ends(self) -> Ends:
        """The ends of the log at some time after this call. Many callers share one survey."""
        if self._next is None:
            self._next = asyncio.create_task(self._survey())
            # Its callers may all have left by the time that it fails.
            self._next.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._next)

    async def is_passed(self, ends: Ends) -> bool:
        positions = await read_positions(self._database)
        return all(_reaches(positions.get(partition), end) for partition, end in ends.items())

    async def _survey(self) -> Ends:
        async with self._one_at_a_time:
            self._next = None
            return await self._surveyor.ends()


def _reaches(position: Position | None, end: Position) -> bool:
    if position is None or position.generation != end.generation:
        return end.offset == 0
    return position.offset >= end.offset
