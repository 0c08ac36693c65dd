"""The columns that a job adds to its output table."""

from typing import Any

import orjson

from queue_service.protocol import bodies
from queue_service.sdk.jobs.items import Item, body_of
from queue_service.sdk.jobs.outcomes import RowOutcome
from queue_service.sdk.jobs.rows.kinds import Kind
from queue_service.sdk.jobs.rows.values import as_text

MAX_PROPERTY_COLUMNS = 100

_KINDS: tuple[Kind, ...] = ("string", "integer", "number", "boolean")


class OutputColumns:
    """The added columns.

    Their types come from the requests, so they don't depend on what the model answers.
    """

    def __init__(self) -> None:
        self._is_text = self._is_single = True
        self._has_tools = False
        self._last_schema: bytes | None = None
        self._properties: dict[str, Kind] = {}

    def add_request(self, envelope: dict[str, Any], schema: bytes | None) -> None:
        """Update the columns and their types for one more request."""
        body = body_of(envelope)
        is_single = body.get("n") in (None, 1) and not isinstance(body.get("prompt"), list)
        self._is_single &= is_single
        self._has_tools |= bool(body.get("tools") or body.get("functions"))
        is_text = is_single and not (schema or self._has_tools or body.get("audio"))
        if not is_text or envelope.get("url") == bodies.EMBEDDINGS:
            self._is_text = False
        if schema and is_single and schema != self._last_schema:
            self._last_schema = schema
            self._add_properties(orjson.loads(schema))

    def kinds(self, shows_revision: bool) -> dict[str, Kind]:
        kinds: dict[str, Kind] = {
            "answer": "string" if self._is_text else "json",
            "status": "string",
            "error": "string",
            "finish_reason": "string" if self._is_single else "json",
        }
        if self._has_tools:
            kinds["tool_calls"] = "json"
        if shows_revision:
            kinds["revision"] = "string"
        return kinds | {f"answer.{name}": kind for name, kind in self._properties.items()}

    def values(self, item: Item, outcome: RowOutcome, unit: str) -> dict[str, Any]:
        answer = outcome.answer
        if self._is_text and answer is not None:
            answer = as_text(answer)
        values = {
            "answer": answer,
            "status": "failed" if outcome.failure else "succeeded",
            "finish_reason": outcome.finish_reason,
            "tool_calls": outcome.tool_calls,
            "revision": (outcome.result or {}).get("revision"),
        }
        if failure := outcome.failure:
            values["error"] = f"{failure.code}: {failure.message} ({unit} {item.line})"
        elif isinstance(answer, dict):
            values |= {
                f"answer.{name}": _cell(answer.get(name), kind)
                for name, kind in self._properties.items()
            }
        return values

    def _add_properties(self, schema: Any) -> None:
        properties = _resolve_ref(schema, schema).get("properties")
        for name, rule in properties.items() if isinstance(properties, dict) else ():
            kind = _kind_of(rule, schema)
            if name in self._properties:
                self._properties[name] = kind if kind == self._properties[name] else "json"
            elif len(self._properties) < MAX_PROPERTY_COLUMNS:
                self._properties[name] = kind


def _cell(value: Any, kind: Kind) -> Any:
    """Convert 1.0 to 1 in an integer column, since JSON Schema counts it as an integer."""
    return int(value) if kind == "integer" and type(value) is float and value % 1 == 0 else value


def _resolve_ref(rule: Any, schema: Any) -> dict[str, Any]:
    """Resolve a local `$ref`, which Pydantic and Zod use for enums and whole objects."""
    if not isinstance(rule, dict):
        return {}
    for key in ("$defs", "definitions"):
        name = str(rule.get("$ref")).removeprefix(f"#/{key}/")
        if isinstance(named := schema.get(key), dict) and isinstance(named.get(name), dict):
            return dict(named[name]) | rule
    return rule


def _kind_of(rule: Any, schema: Any) -> Kind:
    rule = _resolve_ref(rule, schema)
    if isinstance(choices := rule.get("anyOf"), list):
        # An optional field is its type or null.
        choices = [choice for choice in choices if choice != {"type": "null"}]
        rule = _resolve_ref(choices[0], schema) if len(choices) == 1 else rule
    if isinstance(enum := rule.get("enum"), list) and all(isinstance(x, str | None) for x in enum):
        return "string"
    given = rule.get("type")
    types = [name for name in (given if isinstance(given, list) else [given]) if name != "null"]
    return next((kind for kind in _KINDS if types == [kind]), "json")
