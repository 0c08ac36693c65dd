"""Replay dead letters to the topic that they came from.

A replay carries an idempotency key or a mark derived from its letter. So it becomes one request
however often it is sent, and that request's id shows in the ledger whether it has been replayed.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from aiokafka import ConsumerRecord
from aiokafka.errors import TopicAuthorizationFailedError

from queue_service.acceptance.rules import Arrival, accept
from queue_service.base import strict_json
from queue_service.kafka.dead_letter_reader import DeadLetterNotFoundError, DeadLetterReader
from queue_service.kafka.dead_letters import (
    DeadLetter,
    Origin,
    field_key,
    marked_headers,
    own_headers,
)
from queue_service.kafka.errors import KafkaUnavailableError
from queue_service.kafka.records import NotARequestError, Record
from queue_service.kafka.sources import Source, replay_id
from queue_service.kafka.writer import Writer
from queue_service.ledger.db.database import GROUP_BYTES, Database, LedgerUnavailableError
from queue_service.ledger.requests import statuses
from queue_service.protocol import ids
from queue_service.protocol.envelope import (
    RefusedError,
    check_size,
    is_meant_as_request,
    parse_envelope,
)
from queue_service.settings import Settings
from queue_service.settings.sources import DEFAULT_TENANT

_LOOKUP_IDS = 100

_REMEMBERED = 100_000


class RequestRef(NamedTuple):
    """The tenant and id of the request that a dead letter becomes when it is replayed."""

    tenant: str
    id: str


def request_for(settings: Settings, origin: Origin | None, key: str, mark: str) -> RequestRef:
    if source := origin and settings.source(origin.topic):
        return RequestRef(source.tenant, replay_id(source, mark))
    return RequestRef(DEFAULT_TENANT, ids.from_key(DEFAULT_TENANT, key))


class ReplayStatuses:
    """Looks up replayed requests in the ledger. If it is down, sets `outage` and finds none."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.outage: str | None = None

    async def of(self, requests: Collection[RequestRef]) -> dict[str, str]:
        """Return the status of each request that the ledger knows, by id."""
        by_tenant = defaultdict(list)
        for tenant, request_id in requests:
            by_tenant[tenant].append(request_id)
        found: dict[str, str] = {}
        for tenant, wanted in by_tenant.items():
            for start in range(0, len(wanted), _LOOKUP_IDS):
                found |= await self._look_up(tenant, wanted[start : start + _LOOKUP_IDS])
        return found

    async def _look_up(self, tenant: str, request_ids: list[str]) -> dict[str, str]:
        try:
            known = {} if self.outage else await statuses.known(self._database, tenant, request_ids)
        except LedgerUnavailableError as error:
            known, self.outage = {}, str(error)
        return {i: k.status["status"] if k.status else "erased" for i, k in known.items()}


@dataclass(frozen=True, slots=True)
class ReplayOutcome:
    """What happened to one letter in a replay."""

    id: str
    outcome: Literal["sent", "already_replayed", "still_bad", "refused"]
    request_id: str | None = None
    message: str | None = None


class _NotSentError(Exception):
    """A letter can't be replayed. The message says why."""


class Replayer:
    """Checks dead letters, and sends those that are safe to replay."""

    def __init__(
        self,
        settings: Settings,
        reader: DeadLetterReader,
        writer: Writer,
        known_statuses: ReplayStatuses,
    ) -> None:
        self._settings = settings
        self._reader = reader
        self._writer = writer
        self._statuses = known_statuses
        self._sources = {source.topic: Source(source, settings) for source in settings.sources}
        self._seen: set[int] = set()

    def unseen(self, letters: Sequence[DeadLetter]) -> list[DeadLetter]:
        """Drop duplicates, including letters that an earlier replay produced."""
        if len(self._seen) > _REMEMBERED:
            self._seen.clear()
        fresh = []
        for letter in letters:
            request = request_for(
                self._settings, letter.origin, letter.header_key, letter.replay_mark
            )
            if (same := hash((request, letter.record.value))) not in self._seen:
                self._seen.add(same)
                fresh.append(letter)
        return fresh

    async def send(
        self, letters: Sequence[DeadLetter], corrected: bytes | None = None
    ) -> list[ReplayOutcome]:
        """Return each letter's outcome, in order, once Kafka has acknowledged the writes."""
        requests = {letter.id: self._requests(letter, corrected) for letter in letters}
        known_statuses = await self._statuses.of(
            {request for refs in requests.values() for request in refs}
        )
        outcomes: list[ReplayOutcome] = []
        unsent: dict[int, Record] = {}
        size = 0
        for letter in letters:
            try:
                topic = self._topic_for(letter)
                if known := [r.id for r in requests[letter.id] if r.id in known_statuses]:
                    message = (
                        f"Nothing was sent. Its request has the status {known_statuses[known[0]]}."
                    )
                    outcomes.append(
                        ReplayOutcome(str(letter.id), "already_replayed", known[0], message)
                    )
                    continue
                record = await self._record(letter, topic, corrected)
                outcomes.append(self._predict(letter, record, is_corrected=corrected is not None))
            except _NotSentError as refusal:
                outcomes.append(ReplayOutcome(str(letter.id), "refused", message=str(refusal)))
                continue
            unsent[len(outcomes) - 1] = record
            if (size := size + len(record.value or b"")) >= GROUP_BYTES:
                await self._write(unsent, outcomes)
                unsent, size = {}, 0
        await self._write(unsent, outcomes)
        return outcomes

    def _requests(self, letter: DeadLetter, corrected: bytes | None) -> list[RequestRef]:
        """The requests that the letter may already have become."""
        keys = (field_key(corrected), field_key(letter.record.value) or letter.header_key)
        return [
            request_for(self._settings, letter.origin, k, letter.replay_mark) for k in keys if k
        ]

    def _topic_for(self, letter: DeadLetter) -> str:
        """Return the origin topic, but only one whose tenant is fixed by the settings."""
        kafka, origin = self._settings.kafka, letter.origin
        if origin and origin.topic in kafka.api_topics:
            raise _NotSentError(
                f"It is from {origin.topic}, where a record names its tenant. Submit it again "
                "through the API, with a key of the tenant."
            )
        if not origin or origin.topic not in (kafka.requests_topic, *self._sources):
            raise _NotSentError(
                f"Its headers don't say that it is from {kafka.requests_topic}, or from a source "
                "in these settings."
            )
        if not self._reader.has_topic(origin.topic):
            raise _NotSentError(f"Its topic, {origin.topic}, is missing or forbidden.")
        return origin.topic

    async def _record(self, letter: DeadLetter, topic: str, corrected: bytes | None) -> Record:
        try:
            whole = await self._reader.original(letter)
        except DeadLetterNotFoundError as error:
            if corrected is None:
                raise _NotSentError(f"{error} Give the request with --value.") from None
            whole = letter.record
        if not (value := corrected or whole.value):
            raise _NotSentError("It has no value. Give the request with --value.")
        # If the record had no key, its dead letter uses the origin as the key.
        key = None if whole.key == str(letter.origin).encode() else whole.key
        if topic in self._sources:
            return Record(topic, key, value, marked_headers(whole, letter.replay_mark))
        return Record(topic, key, value, own_headers(whole, letter.header_key))

    def _predict(self, letter: DeadLetter, record: Record, *, is_corrected: bool) -> ReplayOutcome:
        """Predict what intake will do with the record."""
        if source := self._sources.get(record.topic):
            return ReplayOutcome(
                str(letter.id), "sent", self._predict_for_source(source, letter, record)
            )
        document = None
        try:
            document = strict_json.loads(record.value or b"")
            check_size(len(record.value or b""))
            self._check(document)
        except (strict_json.NotJsonError, RefusedError) as error:
            # A failed request would use up the letter's key, blocking a corrected replay.
            if is_corrected or is_meant_as_request(document):
                raise _NotSentError(f"It would not run. {error}") from None
            return ReplayOutcome(str(letter.id), "still_bad", message=str(error))
        except Exception as error:
            raise _NotSentError(f"This release can't read it: {type(error).__name__}.") from None
        request_id = ids.from_key(DEFAULT_TENANT, field_key(record.value) or letter.header_key)
        return ReplayOutcome(str(letter.id), "sent", request_id)

    def _predict_for_source(self, source: Source, letter: DeadLetter, record: Record) -> str:
        """Check that the record would run, since other consumers also read a source's topic."""
        arriving: ConsumerRecord = replace(letter.record, **asdict(record))
        try:
            request = source.request(arriving)
        except NotARequestError as error:
            raise _NotSentError(f"It would not run. {error}") from None
        if request.refusal and (self._settings.models or request.refusal.param != "model"):
            raise _NotSentError(f"It would not run. {request.refusal}")
        return request.id

    def _check(self, document: object) -> None:
        # An operator's settings may name nothing but Kafka.
        if self._settings.models:
            arrival = Arrival(DEFAULT_TENANT, datetime.now(UTC), ids.fresh())
            accept(document, arrival, self._settings)
        else:
            parse_envelope(document)

    async def _write(self, unsent: dict[int, Record], outcomes: list[ReplayOutcome]) -> None:
        for topic in {record.topic for record in unsent.values()}:
            positions = [position for position, record in unsent.items() if record.topic == topic]
            message = f"It is larger than max.message.bytes of {topic}."
            try:
                refused = await self._writer.write([unsent[position] for position in positions])
            except KafkaUnavailableError as error:
                if not isinstance(error.__cause__, TopicAuthorizationFailedError):
                    raise
                refused, message = list(range(len(positions))), f"This user lacks Write on {topic}."
            for at in (positions[index] for index in refused):
                outcomes[at] = ReplayOutcome(outcomes[at].id, "refused", message=message)
