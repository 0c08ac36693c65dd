"""The operations on dead letters, which combine Kafka's records with the ledger's statuses."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from queue_service.kafka.dead_letter_reader import (
    DeadLetterNotFoundError,
    DeadLetterReader,
    DeadLetterSummary,
    open_dead_letters,
)
from queue_service.kafka.dead_letters import DeadLetterId
from queue_service.kafka.writer import Writer
from queue_service.ledger.db.database import open_database
from queue_service.settings import Settings
from queue_service.tools.dead_letters.replay import (
    Replayer,
    ReplayOutcome,
    ReplayStatuses,
    request_for,
)


class DeadLetterAdmin:
    """Lists, reads and replays dead letters."""

    def __init__(
        self, settings: Settings, reader: DeadLetterReader, known_statuses: ReplayStatuses
    ) -> None:
        self._settings = settings
        self._reader = reader
        self._statuses = known_statuses

    @property
    def outage(self) -> str | None:
        """Why the ledger was unavailable, if it was."""
        return self._statuses.outage

    async def page(
        self, limit: int, after: Sequence[DeadLetterId] | None
    ) -> tuple[list[dict[str, Any]], list[DeadLetterId]]:
        """A row for each letter, newest first, and the `after` of the next page."""
        letters, rest = await self._reader.page(limit, after)
        requests = [
            request_for(self._settings, letter.origin, letter.idempotency_key, letter.replay_mark)
            for letter in letters
        ]
        found = await self._statuses.of(requests)
        pairs = zip(letters, requests, strict=True)
        return [self._row(letter, request.id, found) for letter, request in pairs], rest

    async def value(self, letter_id: DeadLetterId) -> tuple[bytes | None, str | None]:
        """Return a letter's value and, if it is truncated, why the rest is unavailable."""
        letter = await self._reader.get(letter_id)
        try:
            return (await self._reader.original(letter)).value, None
        except DeadLetterNotFoundError as error:
            return letter.record.value, str(error)

    async def replay(
        self, wanted: Sequence[DeadLetterId], corrected: bytes | None
    ) -> AsyncIterator[list[ReplayOutcome]]:
        """Replay the `wanted` letters, or all of them if it is empty."""
        writer = Writer(self._settings.kafka)
        try:
            replay = Replayer(self._settings, self._reader, writer, self._statuses)
            for letter_id in wanted:
                try:
                    yield await replay.send([await self._reader.get(letter_id)], corrected)
                except DeadLetterNotFoundError as error:
                    yield [ReplayOutcome(str(letter_id), "refused", message=str(error))]
            if not wanted:
                async for letters in self._reader.every():
                    yield await replay.send(replay.unseen(letters))
        finally:
            await writer.close()

    def _row(
        self, letter: DeadLetterSummary, request_id: str, found: dict[str, str]
    ) -> dict[str, Any]:
        status = found.get(request_id)
        return {
            "id": str(letter.id),
            "time": f"{letter.time:%FT%TZ}",
            "origin": letter.origin and str(letter.origin),
            "reason": letter.reason,
            "preview": letter.preview,
            "truncated": letter.is_truncated,
            "replayed": None if self.outage else status is not None,
            "request_id": status and request_id,
            "status": status,
        }


@asynccontextmanager
async def open_admin(settings: Settings) -> AsyncIterator[DeadLetterAdmin]:
    opening = open_dead_letters(settings.kafka, [source.topic for source in settings.sources])
    async with opening as reader, open_database(settings.postgres) as database:
        yield DeadLetterAdmin(settings, reader, ReplayStatuses(database))
