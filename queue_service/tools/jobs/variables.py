"""A table's row as the variables of a template."""

import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from queue_service.templates import Cell, SemicolonCell
from queue_service.tools.jobs.rows.table import Table
from queue_service.tools.jobs.rows.values import Pairs, as_text, plain

WHOLE_ROW = "row"


class _Object(dict[str, Any]):
    """An object that answers to more keys than it lists."""

    unlisted: dict[str, Any]

    def __missing__(self, key: str) -> Any:
        return self.unlisted[key]


def variables_of(values: dict[str, Any], table: Table, aliases: dict[str, str]) -> dict[str, Any]:
    """`aliases` gives the column for each name that the template spells in another way."""
    convert: Callable[[Any], Any] = _of_parquet if table.format == "parquet" else _of_json
    if table.format in ("csv", "tsv"):
        convert = SemicolonCell if table.style.delimiter == ";" else Cell
    row = _Object({name: convert(value) for name, value in values.items()})
    row.unlisted = {name: row[column] for name, column in aliases.items() if column in row}
    return row | row.unlisted | {WHOLE_ROW: row}


def _of_json(value: Any) -> Any:
    """Data frames write NaN for an empty cell."""
    return None if isinstance(value, float) and math.isnan(value) else value


def _of_parquet(value: Any) -> Any:
    """A struct has the fields of all rows, with null for those that this row lacks."""
    if isinstance(value, dict):
        own = _Object({key: _of_parquet(item) for key, item in value.items() if item is not None})
        own.unlisted = dict.fromkeys(value)
        return own
    if isinstance(value, Pairs):
        by_key = {as_text(key): _of_parquet(item) for key, item in value}
        if len(by_key) == len(value):
            return by_key
    if isinstance(value, list | tuple):
        return [_of_parquet(item) for item in value]
    if isinstance(value, float):
        return _of_json(value)
    return Cell(plain(value)) if isinstance(value, Decimal) else plain(value)
