"""The operations on dead letters, which combine Kafka's records with the ledger's statuses."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from queue_service.kafka.dead_letter_reader import Letterbox, NoLetterError, Summary, open_letterbox
from queue_service.kafka.dead_letters import LetterId
from queue_service.kafka.writer import Writer
from queue_service.ledger.db.database import open_database
from queue_service.settings import Settings
from queue_service.tools.dead_letters.replay import Outcome, Replayer, ReplayStatuses, request_for


class Office:
    """Lists, reads and replays dead letters."""

    def __init__(self, settings: Settings, box: Letterbox, known_statuses: ReplayStatuses) -> None:
        self._settings = settings
        self._box = box
        self._statuses = known_statuses

    @property
    def outage(self) -> str | None:
        """Why the ledger was unavailable, if it was."""
        return self._statuses.outage

    async def page(
        self, limit: int, after: Sequence[LetterId] | None
    ) -> tuple[list[dict[str, Any]], list[LetterId]]:
        """A row for each letter, newest first, and the `after` of the next page."""
        letters, rest = await self._box.page(limit, after)
        requests = [
            request_for(self._settings, letter.origin, letter.idempotency_key, letter.replay_mark)
            for letter in letters
        ]
        found = await self._statuses.of(requests)
        pairs = zip(letters, requests, strict=True)
        return [self._row(letter, request.id, found) for letter, request in pairs], rest

    async def value(self, letter_id: LetterId) -> tuple[bytes | None, str | None]:
        """Return a letter's value and, if it is truncated, why the rest is unavailable."""
        letter = await self._box.get(letter_id)
        try:
            return (await self._box.whole(letter)).value, None
        except NoLetterError as error:
            return letter.record.value, str(error)

    async def replay(
        self, wanted: Sequence[LetterId], corrected: bytes | None
    ) -> AsyncIterator[list[Outcome]]:
        """Replay the `wanted` letters, or all of them if it is empty."""
        writer = Writer(self._settings.kafka)
        try:
            replay = Replayer(self._settings, self._box, writer, self._statuses)
            for letter_id in wanted:
                try:
                    yield await replay.send([await self._box.get(letter_id)], corrected)
                except NoLetterError as error:
                    yield [Outcome(str(letter_id), "refused", message=str(error))]
            if not wanted:
                async for letters in self._box.every():
                    yield await replay.send(replay.unseen(letters))
        finally:
            await writer.close()

    def _row(self, letter: Summary, request_id: str, found: dict[str, str]) -> dict[str, Any]:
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
async def open_office(settings: Settings) -> AsyncIterator[Office]:
    letterbox = open_letterbox(settings.kafka, [source.topic for source in settings.sources])
    async with letterbox as box, open_database(settings.postgres) as database:
        yield Office(settings, box, ReplayStatuses(database))
