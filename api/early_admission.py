"""Admit a request whose caller is waiting, while it is still being written to Kafka.

On an idle system, the trip through Kafka and intake is half of a request's delay. This is only a
head start: the request is accepted once Kafka has it, and intake then finds its id taken. If this
fails, intake admits it as usual. At most one runs at a time, so a busy API leaves the work to
intake, which admits in groups.
"""

import asyncio
from contextlib import suppress

from queue_service.ledger.db.database import Database, LedgerUnavailableError
from queue_service.ledger.queue import admission
from queue_service.protocol.request import Request

_MAX_BYTES = 16 << 10


class EarlyAdmission:
    """Starts admissions in the background."""

    def __init__(self, database: Database) -> None:
        self.kafka_is_up = False
        """Whether the last write worked. A submit that is likely to get 503 should not run."""
        self._database = database
        self._task: asyncio.Task[None] | None = None

    def start(self, request: Request) -> None:
        """The id must be new, or it might win over an earlier body that is still on Kafka."""
        is_free = self._task is None or self._task.done()
        if is_free and self.kafka_is_up and len(request.body or b"") <= _MAX_BYTES:
            self._task = asyncio.create_task(self._admit(request))

    async def _admit(self, request: Request) -> None:
        with suppress(LedgerUnavailableError):
            await admission.admit(self._database, [request], {})
