"""Turn cells into Arrow columns of their kind."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from queue_service.sdk.jobs.rows.kinds import Kind, ListOf, Scalar, StructOf, fitted
from queue_service.sdk.jobs.rows.values import replace_surrogates

_TYPES: dict[Scalar, Any] = {
    "string": pa.string(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "float32": pa.float32(),
    "boolean": pa.bool_(),
    "date": pa.date32(),
    "datetime": pa.timestamp("us"),
    "time": pa.time64("us"),
    "json": pa.string(),
}
# Arrow's own JSON type would do, but many readers of Parquet refuse it.
_JSON_MARK = {b"queue_service": b"json"}


def arrow_type(kind: Kind) -> Any:
    if isinstance(kind, ListOf):
        return pa.list_(arrow_field("element", kind.item))
    if isinstance(kind, StructOf):
        return pa.struct([arrow_field(name, inner) for name, inner in kind.fields])
    return _TYPES[kind]


def arrow_field(name: str, kind: Kind) -> Any:
    """A field of this kind. JSON text is marked, so that the next job reads the values."""
    metadata = _JSON_MARK if kind == "json" else None
    return pa.field(replace_surrogates(name), arrow_type(kind), metadata=metadata)


def is_json(field: Any) -> bool:
    """Whether the field's text is JSON."""
    is_marked = _JSON_MARK.items() <= (field.metadata or {}).items()
    return is_marked and (pa.types.is_string(field.type) or pa.types.is_large_string(field.type))


def arrow_array(kind: Kind, cells: Iterable[Any]) -> Any:
    """Build a column, with null for what the kind can't hold."""
    return fitted_array(kind, [fitted(cell, kind) for cell in cells])


def fitted_array(kind: Kind, cells: list[Any]) -> Any:
    """Build a column from cells that `fitted` returned."""
    try:
        return pa.array(cells, arrow_type(kind))
    except UnicodeEncodeError:
        return pa.array(_with_valid_text(cells), arrow_type(kind))


def _with_valid_text(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_valid_text, value))
    if isinstance(value, dict):
        return {replace_surrogates(key): _with_valid_text(item) for key, item in value.items()}
    return replace_surrogates(value) if isinstance(value, str) else value
