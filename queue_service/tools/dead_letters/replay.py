"""Send dead letters back through the door.

A replay carries a key or a mark that follows from its letter. So however often it is sent, it
is one request, and the ledger tells by that request's id whether a letter has been replayed.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from typing import Literal

from aiokafka import ConsumerRecord
from aiokafka.errors import TopicAuthorizationFailedError

from queue_service.acceptance.rules import Arrival, accept
from queue_service.base import strict_json
from queue_service.kafka.connection import KafkaUnavailableError
from queue_service.kafka.dead_letter_reader import Letterbox, NoLetterError
from queue_service.kafka.dead_letters import Letter, field_key, marked_headers, own_headers
from queue_service.kafka.records import NotARequestError
from queue_service.kafka.sources import Source
from queue_service.kafka.writer import Record, Writer
from queue_service.ledger.db.database import GROUP_BYTES
from queue_service.protocol import ids
from queue_service.protocol.envelope import (
    RefusedError,
    check_size,
    is_meant_as_request,
    parse_envelope,
)
from queue_service.settings import Settings
from queue_service.settings.service import DEFAULT_TENANT
from queue_service.tools.dead_letters.conversion import Becoming, States, becoming

_REMEMBERED = 100_000


@dataclass(frozen=True, slots=True)
class Outcome:
    id: str
    outcome: Literal["sent", "already_replayed", "still_bad", "refused"]
    request_id: str | None = None
    message: str | None = None


class _Refusal(Exception):
    """A letter is not sent. The message says why."""


class Replay:
    def __init__(self, settings: Settings, box: Letterbox, writer: Writer, states: States) -> None:
        self._settings = settings
        self._box = box
        self._writer = writer
        self._states = states
        self._sources = {source.topic: Source(source, settings) for source in settings.sources}
        self._seen: set[int] = set()

    def unseen(self, letters: Sequence[Letter]) -> list[Letter]:
        """Without second copies, and without the letters that an earlier replay has become."""
        if len(self._seen) > _REMEMBERED:
            self._seen.clear()
        fresh = []
        for letter in letters:
            request = becoming(self._settings, letter.origin, letter.header_key, letter.replay_mark)
            if (same := hash((request, letter.record.value))) not in self._seen:
                self._seen.add(same)
                fresh.append(letter)
        return fresh

    async def send(self, letters: Sequence[Letter], mended: bytes | None = None) -> list[Outcome]:
        """An outcome for each letter, in order, once Kafka has those that are sent."""
        requests = {letter.id: self._requests(letter, mended) for letter in letters}
        states = await self._states.of({request for its in requests.values() for request in its})
        outcomes: list[Outcome] = []
        unsent: dict[int, Record] = {}
        size = 0
        for letter in letters:
            try:
                topic = self._topic_for(letter)
                if known := [r.id for r in requests[letter.id] if r.id in states]:
                    said = f"Nothing was sent. Its request has the status {states[known[0]]}."
                    outcomes.append(Outcome(str(letter.id), "already_replayed", known[0], said))
                    continue
                record = await self._record(letter, topic, mended)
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

    def _requests(self, letter: Letter, mended: bytes | None) -> list[Becoming]:
        """Those that the letter may have become."""
        keys = (field_key(mended), field_key(letter.record.value) or letter.header_key)
        return [becoming(self._settings, letter.origin, k, letter.replay_mark) for k in keys if k]

    def _topic_for(self, letter: Letter) -> str:
        """Only topics are ever written whose tenant the settings name, and no record can choose."""
        kafka, origin = self._settings.kafka, letter.origin
        if origin and origin.topic in kafka.api_topics:
            raise _Refusal(
                f"It is from {origin.topic}, where a record names its tenant. Submit it anew "
                "through the API, with a key of the tenant."
            )
        if not origin or origin.topic not in (kafka.requests_topic, *self._sources):
            raise _Refusal(
                f"Its headers don't say that it is from {kafka.requests_topic}, or from a source "
                "in these settings."
            )
        if not self._box.has_topic(origin.topic):
            raise _Refusal(f"Its topic, {origin.topic}, is missing or forbidden.")
        return origin.topic

    async def _record(self, letter: Letter, topic: str, mended: bytes | None) -> Record:
        try:
            whole = await self._box.whole(letter)
        except NoLetterError as error:
            if mended is None:
                raise _Refusal(f"{error} Give the request with --value.") from None
            whole = letter.record
        if not (value := mended or whole.value):
            raise _Refusal("It has no value. Give the request with --value.")
        # The letter of a record with no key has its origin for one.
        key = None if whole.key == str(letter.origin).encode() else whole.key
        if topic in self._sources:
            return Record(topic, key, value, marked_headers(whole, letter.replay_mark))
        return Record(topic, key, value, own_headers(whole, letter.header_key))

    def _foresee(self, letter: Letter, record: Record, *, is_mended: bool) -> Outcome:
        """What intake will make of the record."""
        if source := self._sources.get(record.topic):
            return Outcome(str(letter.id), "sent", self._foresee_from(source, letter, record))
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
        request_id = ids.from_key(DEFAULT_TENANT, field_key(record.value) or letter.header_key)
        return Outcome(str(letter.id), "sent", request_id)

    def _foresee_from(self, source: Source, letter: Letter, record: Record) -> str:
        """Others read a source's topic too, so nothing is sent there that would not run."""
        arriving: ConsumerRecord = replace(letter.record, **asdict(record))
        try:
            request = source.request(arriving)
        except NotARequestError as error:
            raise _Refusal(f"It would not run. {error}") from None
        if request.refusal and (self._settings.models or request.refusal.param != "model"):
            raise _Refusal(f"It would not run. {request.refusal}")
        return request.id

    def _check(self, document: object) -> None:
        # An operator's settings may name nothing but Kafka.
        if self._settings.models:
            arrival = Arrival(DEFAULT_TENANT, datetime.now(UTC), ids.fresh())
            accept(document, arrival, self._settings)
        else:
            parse_envelope(document)

    async def _write(self, unsent: dict[int, Record], outcomes: list[Outcome]) -> None:
        for topic in {record.topic for record in unsent.values()}:
            places = [place for place, record in unsent.items() if record.topic == topic]
            said = f"It is larger than max.message.bytes of {topic}."
            try:
                refused = await self._writer.write([unsent[place] for place in places])
            except KafkaUnavailableError as error:
                if not isinstance(error.__cause__, TopicAuthorizationFailedError):
                    raise
                refused, said = list(range(len(places))), f"Kafka forbids us to write to {topic}."
            for at in (places[index] for index in refused):
                outcomes[at] = Outcome(outcomes[at].id, "refused", message=said)
