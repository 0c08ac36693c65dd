"""The columns that a job adds to its output table."""

from typing import Any

import orjson

from queue_service.protocol import bodies, scoring
from queue_service.sdk.jobs.items import Item, body_of
from queue_service.sdk.jobs.outcomes import RowOutcome
from queue_service.sdk.jobs.rows.kinds import MAX_FIELDS, VECTOR, Kind, ListOf, StructOf, holds
from queue_service.sdk.jobs.rows.values import as_text
from queue_service.sdk.jobs.schema_kinds import kind_of, property_kinds

_DOCUMENT = StructOf((("text", "string"),))
_RANKING = ListOf(
    StructOf((("index", "integer"), ("relevance_score", "number"), ("document", _DOCUMENT)))
)


class OutputColumns:
    """The added columns.

    Their types come from the requests, so they don't depend on what the model answers.
    `is_typed` says that each of the output's columns has one type, as in Parquet.
    """

    def __init__(self, is_typed: bool = False) -> None:
        self._is_typed = is_typed
        self._kind: Kind | None = None
        """The kind of a single answer, in any row."""
        self._has_several = self._has_tools = self._has_schema = False
        self._last_schema: bytes | None = None
        self._last_kind: Kind = "json"
        self._last_properties: dict[str, Kind] = {}
        self._properties: dict[str, Kind] = {}

    def add_request(self, envelope: dict[str, Any], schema: bytes | None) -> None:
        """Update the columns and their types for one more request."""
        body = body_of(envelope)
        has_several = _has_several_answers(envelope)
        self._has_several |= has_several
        self._has_tools |= bool(body.get("tools") or body.get("functions"))
        kind = _kind_without_schema(envelope)
        if schema:
            if schema != self._last_schema:
                document = orjson.loads(schema)
                self._last_schema, self._last_kind = schema, kind_of(document)
                self._last_properties = property_kinds(document)
            self._has_schema, kind = True, self._last_kind
            if not has_several:
                self._add_properties()
        if self._has_tools or body.get("audio"):
            kind = "json"
        self._kind = kind if self._kind in (None, kind) else "json"

    def kinds(self, shows_revision: bool) -> dict[str, Kind]:
        answer = self._kind or "string"
        kinds: dict[str, Kind] = {
            "answer": ListOf(answer) if self._lists_answers else answer,
            "status": "string",
            "error": "string",
            "finish_reason": ListOf("string") if self._has_several else "string",
        }
        if self._has_tools:
            kinds["tool_calls"] = "json"
        if self._keeps_raw:
            kinds["raw_answer"] = "string"
        if shows_revision:
            kinds["revision"] = "string"
        return kinds | {f"answer.{name}": kind for name, kind in self._properties.items()}

    def values(self, item: Item, outcome: RowOutcome, place: str) -> dict[str, Any]:
        """A row's added cells. `place` says where the row is in the input."""
        answer, failure = outcome.answer, outcome.failure
        if self._kind == "string" and not self._has_several and answer is not None:
            answer = as_text(answer)
        values = {
            "answer": answer,
            "status": "failed" if failure else "succeeded",
            "finish_reason": outcome.finish_reason,
            "tool_calls": outcome.tool_calls,
            "revision": (outcome.result or {}).get("revision"),
        }
        if failure:
            values["error"] = f"{failure.code}: {failure.message} ({place})"
        elif isinstance(answer, dict):
            values |= {
                f"answer.{name}": _cell(answer.get(name), kind)
                for name, kind in self._properties.items()
            }
        if self._is_typed and answer is not None:
            values |= self._typed(item, outcome)
        return values

    @property
    def most_columns(self) -> int:
        """How many columns the requests so far may need, counting `revision`."""
        return 5 + self._has_tools + self._keeps_raw + len(self._properties)

    @property
    def _lists_answers(self) -> bool:
        return self._has_several and self._kind != "json"

    @property
    def _keeps_raw(self) -> bool:
        return self._is_typed and self._has_schema and self._kind != "json"

    def _typed(self, item: Item, outcome: RowOutcome) -> dict[str, Any]:
        """The cells that differ where a column has a single type."""
        answer, reason, kind = outcome.answer, outcome.finish_reason, self._kind or "string"
        cells: dict[str, Any] = {}
        if self._has_several and not _has_several_answers(orjson.loads(item.request)):
            cells["finish_reason"] = reason and [reason]
            cells["answer"] = answer = [answer] if self._lists_answers else answer
        if self._keeps_raw and outcome.failure:
            cells |= {"answer": None, "raw_answer": as_text(outcome.answer)}
        elif self._keeps_raw and not holds(answer, ListOf(kind) if self._lists_answers else kind):
            cells["raw_answer"] = as_text(outcome.answer)
        return cells

    def _add_properties(self) -> None:
        for name, kind in self._last_properties.items():
            if name in self._properties:
                self._properties[name] = kind if kind == self._properties[name] else "json"
            elif len(self._properties) < MAX_FIELDS:
                self._properties[name] = kind
        self._last_properties = {}


def _kind_without_schema(envelope: dict[str, Any]) -> Kind:
    url = envelope.get("url")
    if url == bodies.EMBEDDINGS:
        return "string" if body_of(envelope).get("encoding_format") == "base64" else VECTOR
    if url == bodies.RERANK:
        return _RANKING
    return "number" if url == bodies.SCORE else "string"


def _has_several_answers(envelope: dict[str, Any]) -> bool:
    """Whether the request has several choices, prompts, texts to embed or pairs to score."""
    body, url = body_of(envelope), envelope.get("url")
    if url == bodies.SCORE:
        return any(map(_are_several, scoring.sides(body)))
    texts = body.get("input" if url == bodies.EMBEDDINGS else "prompt")
    return body.get("n") not in (None, 1) or _are_several(texts)


def _are_several(texts: Any) -> bool:
    """A list of numbers is the tokens of a single text."""
    return isinstance(texts, list) and len(texts) > 1 and not isinstance(texts[0], int)


def _cell(value: Any, kind: Kind) -> Any:
    """Convert 1.0 to 1 in an integer column, since JSON Schema counts it as an integer."""
    return int(value) if kind == "integer" and type(value) is float and value % 1 == 0 else value
