"""Send dead letters back through the door.

A replay carries an idempotency key that follows from its letter. So however often it is sent, it
is one request, and the ledger tells by that request's id whether a letter has been replayed.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Literal

from queue_service import ids, strict_json
from queue_service.acceptance import Arrival, accept
from queue_service.envelope import RefusedError, check_size, is_meant_as_request, parse_envelope
from queue_service.kafka.letterbox import Letterbox, NoLetterError
from queue_service.kafka.letters import Letter, field_key, own_headers
from queue_service.kafka.writer import Record, Writer
from queue_service.ledger import statuses
from queue_service.ledger.database import GROUP_BYTES, Database, LedgerUnavailableError
from queue_service.settings import Settings
from queue_service.settings.service import DEFAULT_TENANT

_LOOKUP_IDS = 100
_REMEMBERED = 100_000


@dataclass(frozen=True, slots=True)
class Outcome:
    id: str
    outcome: Literal["sent", "already_replayed", "still_bad", "refused"]
    request_id: str | None = None
    message: str | None = None


class _Refusal(Exception):
    """A letter is not sent. The message says why."""


def request_id_of(idempotency_key: str) -> str:
    return ids.from_key(DEFAULT_TENANT, idempotency_key)


class States:
    """What the ledger knows of replays. Listing and replaying both go on without it."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.outage: str | None = None

    async def of(self, request_ids: Collection[str]) -> dict[str, str]:
        wanted = list(request_ids)
        found: dict[str, str] = {}
        while wanted and self.outage is None:
            some, wanted = wanted[:_LOOKUP_IDS], wanted[_LOOKUP_IDS:]
            try:
                known = await statuses.known(self._database, DEFAULT_TENANT, some)
            except LedgerUnavailableError as error:
                self.outage = str(error)
            else:
                found |= {i: k.status["status"] if k.status else "erased" for i, k in known.items()}
        return found


class Replay:
    def __init__(self, settings: Settings, box: Letterbox, writer: Writer, states: States) -> None:
        self._settings = settings
        self._box = box
        self._writer = writer
        self._states = states
        self._seen: set[int] = set()

    def unseen(self, letters: Sequence[Letter]) -> list[Letter]:
        """Without second copies, and without the letters that an earlier replay has become."""
        if len(self._seen) > _REMEMBERED:
            self._seen.clear()
        fresh = []
        for letter in letters:
            if (same := hash((letter.header_key, letter.record.value))) not in self._seen:
                self._seen.add(same)
                fresh.append(letter)
        return fresh

    async def send(self, letters: Sequence[Letter], mended: bytes | None = None) -> list[Outcome]:
        """An outcome for each letter, in order, once Kafka has those that are sent."""
        keys = {letter.id: _keys(letter, mended) for letter in letters}
        states = await self._states.of({request_id_of(k) for its in keys.values() for k in its})
        outcomes: list[Outcome] = []
        unsent: dict[int, Record] = {}
        size = 0
        for letter in letters:
            try:
                self._check_origin(letter)
                if known := [i for i in map(request_id_of, keys[letter.id]) if i in states]:
                    said = f"Nothing was sent. Its request has the status {states[known[0]]}."
                    outcomes.append(Outcome(str(letter.id), "already_replayed", known[0], said))
                    continue
                record = await self._record(letter, mended)
                outcomes.append(self._foresee(letter, record, is_mended=mended is not None))
            except _Refusal as refusal:
                outcomes.append(Outcome(str(letter.id), "refused", message=str(refusal)))
                continue
            unsent[len(outcomes) - 1] = record
            if (size := size + len(record.value or b"")) >= GROUP_BYTES:
                await self._write(unsent, outcomes)
                unsent, size = {}, 0
        await self._write(unsent, outcomes)
        return outcomes

    def _check_origin(self, letter: Letter) -> None:
        """Only the requests topic is ever written, where no record can choose its tenant."""
        kafka, origin = self._settings.kafka, letter.origin
        if origin and origin.topic in kafka.api_topics:
            raise _Refusal(
                f"It is from {origin.topic}, where a record names its tenant. Submit it anew "
                "through the API, with a key of the tenant."
            )
        if not origin or origin.topic != kafka.requests_topic:
            raise _Refusal(f"Its headers don't say that it is from {kafka.requests_topic}.")

    async def _record(self, letter: Letter, mended: bytes | None) -> Record:
        try:
            whole = await self._box.whole(letter)
        except NoLetterError as error:
            if mended is None:
                raise _Refusal(f"{error} Give the request with --value.") from None
            whole = letter.record
        if not (value := mended or whole.value):
            raise _Refusal("It has no value. Give the request with --value.")
        # The letter of a record with no key has its origin for one.
        key = b"" if whole.key in (None, str(letter.origin).encode()) else whole.key
        headers = own_headers(whole, letter.header_key)
        return Record(self._settings.kafka.requests_topic, key, value, headers)

    def _foresee(self, letter: Letter, record: Record, *, is_mended: bool) -> Outcome:
        """What intake will make of the record."""
        document = None
        try:
            document = strict_json.loads(record.value or b"")
            check_size(len(record.value or b""))
            self._check(document)
        except (strict_json.NotJsonError, RefusedError) as error:
            # A failed request would use up the letter's key, and no better value could follow.
            if is_mended or is_meant_as_request(document):
                raise _Refusal(f"It would not run. {error}") from None
            return Outcome(str(letter.id), "still_bad", message=str(error))
        except Exception as error:
            raise _Refusal(f"This release can't read it: {type(error).__name__}.") from None
        request_id = request_id_of(field_key(record.value) or letter.header_key)
        return Outcome(str(letter.id), "sent", request_id)

    def _check(self, document: object) -> None:
        # An operator's settings may name nothing but Kafka.
        if self._settings.models:
            arrival = Arrival(DEFAULT_TENANT, datetime.now(UTC), ids.fresh())
            accept(document, arrival, self._settings)
        else:
            parse_envelope(document)

    async def _write(self, unsent: dict[int, Record], outcomes: list[Outcome]) -> None:
        places = list(unsent)
        said = f"It is larger than max.message.bytes of {self._settings.kafka.requests_topic}."
        for index in await self._writer.write(list(unsent.values())):
            at = places[index]
            outcomes[at] = replace(outcomes[at], outcome="refused", request_id=None, message=said)


def _keys(letter: Letter, mended: bytes | None) -> list[str]:
    """The keys under which the letter may have become a request."""
    keys = (field_key(mended), field_key(letter.record.value) or letter.header_key)
    return [key for key in keys if key]
