"""The dead letters on Kafka, together with what the ledger knows of their replays."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from queue_service.kafka.dead_letter_reader import Letterbox, NoLetterError, Summary, open_letterbox
from queue_service.kafka.dead_letters import LetterId
from queue_service.kafka.writer import Writer
from queue_service.ledger.db.database import open_database
from queue_service.settings import Settings
from queue_service.tools.dead_letters.conversion import States, becoming
from queue_service.tools.dead_letters.replay import Outcome, Replay


class Office:
    def __init__(self, settings: Settings, box: Letterbox, states: States) -> None:
        self._settings = settings
        self._box = box
        self._states = states

    @property
    def outage(self) -> str | None:
        """Why the ledger could not be asked, if it could not."""
        return self._states.outage

    async def page(
        self, limit: int, after: Sequence[LetterId] | None
    ) -> tuple[list[dict[str, Any]], list[LetterId]]:
        """A row for each letter, newest first, and the `after` of the next page."""
        letters, rest = await self._box.page(limit, after)
        requests = [
            becoming(self._settings, letter.origin, letter.idempotency_key, letter.replay_mark)
            for letter in letters
        ]
        found = await self._states.of(requests)
        pairs = zip(letters, requests, strict=True)
        return [self._row(letter, request.id, found) for letter, request in pairs], rest

    async def value(self, letter_id: LetterId) -> tuple[bytes | None, str | None]:
        """A letter's value. Where that is only its start, also why the rest can't be had."""
        letter = await self._box.get(letter_id)
        try:
            return (await self._box.whole(letter)).value, None
        except NoLetterError as error:
            return letter.record.value, str(error)

    async def replay(
        self, wanted: Sequence[LetterId], mended: bytes | None
    ) -> AsyncIterator[list[Outcome]]:
        """Send the letters that are `wanted`, or with none, all of them."""
        writer = Writer(self._settings.kafka)
        try:
            replay = Replay(self._settings, self._box, writer, self._states)
            for letter_id in wanted:
                try:
                    yield await replay.send([await self._box.get(letter_id)], mended)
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
        yield Office(settings, box, States(database))
