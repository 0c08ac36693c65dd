"""The types of the columns that a job writes."""

import datetime
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from queue_service.base import strict_json
from queue_service.sdk.jobs.rows.values import as_text

MAX_FIELDS = 100
MAX_DEPTH = 8
"""An object with more keys or a value with more levels than these is stored as JSON text."""

Scalar = Literal[
    "string", "integer", "number", "float32", "boolean", "date", "datetime", "time", "json"
]
"""A `json` column holds any value, which a typed format stores as JSON text."""


@dataclass(frozen=True, slots=True)
class ListOf:
    """A list whose items have one kind."""

    item: "Kind"


@dataclass(frozen=True, slots=True)
class StructOf:
    """An object with known keys, each with its own kind."""

    fields: tuple[tuple[str, "Kind"], ...]


Kind: TypeAlias = Scalar | ListOf | StructOf

VECTOR = ListOf("float32")

_SCALARS: dict[type, Scalar] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    datetime.timedelta: "number",
    datetime.date: "date",
    datetime.datetime: "datetime",
    datetime.time: "time",
}
_WIDER: dict[frozenset[Kind], Kind] = {
    frozenset({"integer", "number"}): "number",
    frozenset({"date", "datetime"}): "datetime",
}
_EXACT_IN_A_FLOAT = 2**53


def fitted(value: Any, kind: Kind) -> Any:
    """Convert a value to its column's kind. What the kind can't hold becomes None."""
    if value is None:
        return None
    if isinstance(kind, ListOf):
        if not isinstance(value, list):
            return None
        is_ready = kind.item in ("float32", "number") and set(map(type, value)) == {float}
        return value if is_ready else [fitted(item, kind.item) for item in value]
    if isinstance(kind, StructOf):
        if not isinstance(value, dict):
            return None
        return {name: fitted(value.get(name), inner) for name, inner in kind.fields}
    return _fitted_scalar(value, kind)


def _fitted_scalar(value: Any, kind: Scalar) -> Any:
    match kind, value:
        case "string", _:
            return as_text(value)
        case "json", _:
            return strict_json.dumps(value).decode()
        case _, bool():
            return value if kind == "boolean" else None
        case "integer", int() | float():
            # JSON Schema counts 1.0 as an integer.
            return int(value) if -(2**63) <= value < 2**63 and value % 1 == 0 else None
        case "number" | "float32", int():
            return float(value) if value.bit_length() < 1024 else None
        case "number" | "float32", float():
            return value
        case "number", datetime.timedelta():
            return value.total_seconds()
        case "datetime", datetime.date() if type(value) is datetime.date:
            return datetime.datetime.combine(value, datetime.time())
    return value if _SCALARS.get(type(value)) == kind else None


def holds(value: Any, kind: Kind) -> bool:
    """Whether `fitted` loses nothing of the value."""
    if value is None:
        return True
    if isinstance(kind, ListOf):
        return isinstance(value, list) and all(holds(item, kind.item) for item in value)
    if isinstance(kind, StructOf):
        fields = dict(kind.fields)
        return isinstance(value, dict) and all(
            name in fields and holds(item, fields[name]) for name, item in value.items()
        )
    return kind == "json" or bool(_fitted_scalar(value, kind) == value)


def kinds_of(columns: list[str], rows: Iterable[dict[str, Any]]) -> dict[str, Kind]:
    """For each column, a kind that holds all of its values exactly. A mixed column is text."""
    seen = {name: _Seen(0) for name in columns}
    for row in rows:
        for name, value in row.items():
            seen[name].add(value)
    return {name: each.kind(mixed="string") for name, each in seen.items()}


class _Seen:
    """What has been found at one place in the values of a column."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._scalars: set[Scalar] = set()
        self._is_beyond_floats = False
        self._items: _Seen | None = None
        self._fields: dict[str, _Seen] | None = None

    def add(self, value: Any) -> None:
        if isinstance(value, list) and self._depth < MAX_DEPTH:
            self._items = self._items or _Seen(self._depth + 1)
            for item in value:
                self._items.add(item)
        elif isinstance(value, dict) and self._depth < MAX_DEPTH:
            self._fields = fields = self._fields or {}
            for name, item in value.items():
                if name not in fields and len(fields) <= MAX_FIELDS:
                    fields[name] = _Seen(self._depth + 1)
                if name in fields:
                    fields[name].add(item)
        elif type(value) is int and abs(value) > _EXACT_IN_A_FLOAT:
            self._is_beyond_floats = True
            self._scalars.add("integer" if -(2**63) <= value < 2**63 else "json")
        elif value is not None:
            self._scalars.add(
                "string" if isinstance(value, str) else _SCALARS.get(type(value), "json")
            )

    def kind(self, mixed: Kind = "json") -> Kind:
        kinds: set[Kind] = set(self._scalars)
        if self._items:
            kinds.add(ListOf(self._items.kind()))
        if self._fields is not None:
            fields = tuple((name, seen.kind()) for name, seen in self._fields.items())
            kinds.add(StructOf(fields) if 0 < len(fields) <= MAX_FIELDS else "json")
        if len(kinds) <= 1:
            return next(iter(kinds), "string")
        return mixed if self._is_beyond_floats else _WIDER.get(frozenset(kinds), mixed)
