"""A row as a request, checked for all that would make the service refuse its whole batch."""

import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from queue_service.base import strict_json, wording
from queue_service.protocol import bodies
from queue_service.protocol.envelope import RefusedError, check_size, parse_envelope
from queue_service.protocol.json_lines import as_line
from queue_service.tools.jobs import schemas
from queue_service.tools.jobs.errors import Fault

_ROOM_FOR_ID = 4096
_NOT_ASKED = frozenset({"priority", "expires_in"})
"""These change when an answer comes, and not what it says."""


class Item(NamedTuple):
    line: int
    label: Any = None
    """The user's own id for the row, as they wrote it."""
    fault: Fault | None = None
    request: bytes = b""
    """The envelope, less its `custom_id`."""
    fingerprint: bytes = b""
    model: str | None = None
    schema: bytes | None = None
    values: bytes = b""
    """A table's row, pickled."""


@dataclass(frozen=True, slots=True)
class Overrides:
    """What the command line sets in every request."""

    model: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None

    def apply(self, body: dict[str, Any], url: str) -> dict[str, Any]:
        given: dict[str, Any] = {} if self.model is None else {"model": self.model}
        if url != bodies.EMBEDDINGS:
            if self.temperature is not None:
                given["temperature"] = self.temperature
            if self.max_tokens is not None:
                given[_limit_name(body, url)] = self.max_tokens
        return body | given if given else body


def make_item(line: int, document: Any, overrides: Overrides, values: bytes = b"") -> Item:
    """The service checks the rest, and fails such a row alone."""
    label = document.get("custom_id") if isinstance(document, dict) else None
    try:
        envelope = _sendable(document, overrides)
        request = orjson.dumps(envelope)
        check_size(len(as_line(request)) + _ROOM_FOR_ID)
        body = body_of(envelope)
        schema = schemas.asked_for(body)
    except RefusedError as error:
        return Item(line, label, Fault(error.code, str(error)), values=values)
    asked = request
    if not _NOT_ASKED.isdisjoint(envelope):
        asked = orjson.dumps({k: v for k, v in envelope.items() if k not in _NOT_ASKED})
    fingerprint = hashlib.sha256(asked + orjson.dumps(label)).digest()[:16]
    return Item(line, label, None, request, fingerprint, body.get("model"), schema, values)


def body_of(envelope: dict[str, Any]) -> dict[str, Any]:
    body = None if "prompt" in envelope or "messages" in envelope else envelope.get("body")
    return body if isinstance(body, dict) else envelope


def label_text(label: Any) -> str | None:
    """The id as the service can take it, if it can."""
    if label is None:
        return None
    text = label if isinstance(label, str) else strict_json.dumps(label).decode()
    return text if 0 < len(text) <= 512 and "\0" not in text else None


def _sendable(document: Any, overrides: Overrides) -> dict[str, Any]:
    if not isinstance(document, dict) or strict_json.find_flaw(document):
        parse_envelope(document)
    envelope = {key: value for key, value in document.items() if key != "custom_id"}
    url = envelope.get("url", bodies.CHAT)
    if not isinstance(url, str) or url not in bodies.BODIES:
        message = f"url: {wording.quoted(url)} is not one of {', '.join(bodies.BODIES)}."
        raise RefusedError("invalid_request", message)
    body = body_of(envelope)
    is_nested = body is not envelope
    if not (
        (is_nested or "prompt" in envelope or "messages" in envelope)
        and envelope.get("method", "POST") == "POST"
        and isinstance(body.get("model"), str | None)
    ):
        parse_envelope(envelope)
    changed = overrides.apply(body, url)
    return envelope | {"body": changed} if is_nested else changed


def _limit_name(body: dict[str, Any], url: str) -> str:
    if url == bodies.RESPONSES:
        return "max_output_tokens"
    return "max_completion_tokens" if "max_completion_tokens" in body else "max_tokens"
