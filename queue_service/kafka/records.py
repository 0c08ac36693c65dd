"""The records that the service itself writes: accepted requests and dead letters."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import orjson
from aiokafka import ConsumerRecord
from pydantic import AfterValidator, AwareDatetime, BaseModel, Field, ValidationError

from queue_service.protocol import accounts, ids, traceparent
from queue_service.protocol.envelope import Label, Lifetime, Priority, Webhook
from queue_service.protocol.request import Request
from queue_service.settings import KafkaSettings
from queue_service.settings.models import Name

VERSION = 1
_TRUNCATED_BYTES = 32 << 10


Headers = list[tuple[str, bytes | None]]


@dataclass(slots=True)
class Record:
    """A record to write."""

    topic: str
    key: bytes | None
    value: bytes | None
    headers: Headers = field(default_factory=list)


class NotARequestError(Exception):
    """A record is not a request, and goes to the dead letters. The message is the reason."""


class NewerVersionError(Exception):
    """A record was written by a later release, and must wait for an intake that can read it."""


class _Accepted(BaseModel):
    version: Literal[1]
    id: Annotated[str, Field(pattern=ids.PATTERN)]
    tenant: Name
    created_at: AwareDatetime
    fingerprint: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    model: Name
    url: Label
    body: dict[str, Any]
    custom_id: Label | None
    priority: Priority
    expires_in: Lifetime | None
    webhook: Webhook | None
    metadata: dict[str, Any] | None
    retry_of: Annotated[str, Field(pattern=ids.PATTERN)] | None = None
    in_array: bool = False
    job: Label | None = None
    is_background: bool = False
    base_model: Name | None = None
    account: Annotated[str, AfterValidator(accounts.check)] | None = None


def accepted_record(r: Request, topic: str) -> Record:
    value = {
        "version": VERSION,
        "id": r.id,
        "tenant": r.tenant,
        "created_at": r.created_at,
        "fingerprint": r.fingerprint.hex(),
        "model": r.model,
        "url": r.url,
        "body": r.body and orjson.Fragment(r.body),
        "custom_id": r.custom_id,
        "priority": r.priority,
        "expires_in": r.expires_in,
        "webhook": r.webhook,
        "metadata": r.metadata and orjson.Fragment(r.metadata),
        "retry_of": r.retry_of,
        "in_array": r.in_array,
        "job": r.job,
        "is_background": r.is_background,
        "base_model": r.base_model,
        "account": r.account,
    }
    # Keyed by id, so that two bodies under one idempotency key stay in order, and the first wins.
    return Record(topic, r.id.encode(), orjson.dumps(value), traceparent.for_record(r.trace))


def read_accepted(value: bytes | None, trace: str | None = None) -> Request:
    try:
        document = orjson.loads(value or b"")
        version = document.get("version") if isinstance(document, dict) else None
        if isinstance(version, int) and version > VERSION:
            raise NewerVersionError(f"its version is {version}, and this release reads {VERSION}")
        record = _Accepted.model_validate(document)
        encoded = {
            "fingerprint": bytes.fromhex(record.fingerprint),
            "body": orjson.dumps(record.body),
            "metadata": orjson.dumps(record.metadata) if record.metadata else None,
        }
    except (orjson.JSONDecodeError, orjson.JSONEncodeError, ValidationError):
        raise NotARequestError(
            "Not a record of the API, which alone writes this topic. Use the requests topic."
        ) from None
    fields: dict[str, Any] = vars(record) | encoded
    del fields["version"]
    return Request(**fields, trace=trace)


def dead_letter(origin: ConsumerRecord, reason: str, settings: KafkaSettings) -> Record:
    headers = [(name, value) for name, value in origin.headers if not name.startswith("qs-")]
    place = f"{origin.topic}/{origin.partition}/{origin.offset}".encode()
    key = place if origin.key is None else origin.key
    return Record(settings.dead_letters_topic, key, origin.value, headers + _about(origin, reason))


def short_dead_letter(origin: ConsumerRecord, reason: str, settings: KafkaSettings) -> Record:
    """For a record too large for the topic. Its headers say where the original is."""
    letter = dead_letter(origin, reason, settings)
    return replace(
        letter,
        key=(letter.key or b"")[:1024],
        value=(letter.value or b"")[:_TRUNCATED_BYTES],
        headers=[*_about(origin, reason), ("qs-truncated", b"true")],
    )


def _about(origin: ConsumerRecord, reason: str) -> Headers:
    facts = {
        "qs-reason": reason,
        "qs-topic": origin.topic,
        "qs-partition": origin.partition,
        "qs-offset": origin.offset,
    }
    return [(name, str(fact).encode(errors="replace")) for name, fact in facts.items()]
