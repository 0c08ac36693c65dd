"""Turn each row into a request, and keep the requests on disk while the job runs."""

import hashlib
import itertools
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from queue_service.base import strict_json, wording
from queue_service.protocol import bodies
from queue_service.protocol.envelope import RefusedError, check_size, parse_envelope
from queue_service.protocol.json_lines import as_line
from queue_service.sdk.jobs import schemas
from queue_service.sdk.jobs.errors import RowFailure

_ROOM_FOR_ID = 4096
SCHEDULING_FIELDS = frozenset({"priority", "expires_in"})
"""Fields left out of the fingerprint, because they change only when the answer arrives."""

_GROUP_ITEMS = 500
_GROUP_BYTES = 1 << 20


class Item(NamedTuple):
    """One input row: its request, or the reason that it can't be sent."""

    line: int
    custom_id: Any = None
    """The user's own id for the row, as they wrote it."""
    failure: RowFailure | None = None
    request: bytes = b""
    """The encoded envelope, without its `custom_id`."""
    fingerprint: bytes = b""
    model: str | None = None
    schema: bytes | None = None
    values: bytes = b""
    """A table's row, pickled."""
    shared_fingerprint: bytes | None = None
    """A fingerprint without the id, if every row with this request can have the same answer."""


@dataclass(frozen=True, slots=True)
class Overrides:
    """Values from the caller that replace those in every request."""

    model: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    """More fields for the body, whose strings are not templates."""

    def apply(self, body: dict[str, Any], url: str) -> dict[str, Any]:
        given = self.fields | ({} if self.model is None else {"model": self.model})
        if url not in bodies.POOLING:
            if self.temperature is not None:
                given["temperature"] = self.temperature
            if self.max_tokens is not None:
                given[_limit_name(body, url)] = self.max_tokens
        return body | given if given else body


class Spool:
    """A snapshot of a job's items, so that editing the input during the run can't mix them up.

    It is an unnamed file, which a killed process can't leave behind. It allows one reader at a
    time.
    """

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._groups = 0

    def keep(self, items: Iterable[Item]) -> Iterator[Item]:
        """Write each item to the spool as it passes through."""
        group, size = [], 0
        for item in items:
            group.append(item)
            size += len(item.request) + len(item.values)
            if len(group) == _GROUP_ITEMS or size > _GROUP_BYTES:
                self._write(group)
                group, size = [], 0
            yield item
        self._write(group)

    def __iter__(self) -> Iterator[Item]:
        self._file.seek(0)
        groups = (pickle.load(self._file) for _ in range(self._groups))
        return map(Item._make, itertools.chain.from_iterable(groups))

    def close(self) -> None:
        self._file.close()

    def _write(self, group: list[Item]) -> None:
        pickle.dump(list(map(tuple, group)), self._file)
        self._groups += 1


def make_item(line: int, document: Any, overrides: Overrides, values: bytes = b"") -> Item:
    """Build a row's item, checking everything that would make the service reject a whole batch.

    The service checks the rest, and fails only that row.
    """
    custom_id = document.get("custom_id") if isinstance(document, dict) else None
    try:
        envelope = _checked_envelope(document, overrides)
        schemas.parse_text_schema(body := body_of(envelope))
        request = strict_json.dumps(envelope)
        check_size(len(as_line(request)) + _ROOM_FOR_ID)
        schema = schemas.requested_schema(body)
    except RefusedError as error:
        return Item(line, custom_id, RowFailure(error.code, str(error)), values=values)
    hashed = request
    if not SCHEDULING_FIELDS.isdisjoint(envelope):
        hashed = orjson.dumps({k: v for k, v in envelope.items() if k not in SCHEDULING_FIELDS})
    own = _fingerprint(hashed, custom_id)
    shared = _fingerprint(hashed, None) if _can_share_answer(envelope, body) else None
    return Item(line, custom_id, None, request, own, body.get("model"), schema, values, shared)


def fully_checked(item: Item) -> Item:
    """Fail the item if the service would refuse it under any settings."""
    try:
        if item.failure is None:
            parse_envelope(orjson.loads(item.request))
    except RefusedError as error:
        return item._replace(failure=RowFailure(error.code, str(error)))
    return item


def body_of(envelope: dict[str, Any]) -> dict[str, Any]:
    body = None if "prompt" in envelope or "messages" in envelope else envelope.get("body")
    return body if isinstance(body, dict) else envelope


def custom_id_text(custom_id: Any) -> str | None:
    """Return the id as text that the service accepts, or None if that is impossible."""
    if custom_id is None:
        return None
    text = custom_id if isinstance(custom_id, str) else strict_json.dumps(custom_id).decode()
    return text if 0 < len(text) <= 512 and "\0" not in text else None


def _fingerprint(request: bytes, custom_id: Any) -> bytes:
    return hashlib.sha256(request + orjson.dumps(custom_id)).digest()[:16]


def _can_share_answer(envelope: dict[str, Any], body: dict[str, Any]) -> bool:
    """Whether nothing is sampled. A row with a webhook still needs its own call."""
    is_sampled = not _is_pooling(envelope) and body.get("temperature") != 0
    return not (is_sampled or envelope.get("webhook"))


def _is_pooling(envelope: dict[str, Any]) -> bool:
    return bodies.endpoint_of(envelope.get("url", bodies.CHAT)) in bodies.POOLING


def _checked_envelope(document: Any, overrides: Overrides) -> dict[str, Any]:
    if not isinstance(document, dict) or strict_json.find_problem(document):
        parse_envelope(document)
    envelope = {key: value for key, value in document.items() if key != "custom_id"}
    url = envelope.get("url", bodies.CHAT)
    if not isinstance(url, str) or (url := bodies.endpoint_of(url)) not in bodies.BODIES:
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
