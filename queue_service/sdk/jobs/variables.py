"""Turn a row's cells into the variables of a template."""

import math
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

from queue_service.base import wording
from queue_service.sdk.jobs.errors import RowFailure
from queue_service.sdk.jobs.rows.table import Table, earlier_answers, normalize_name
from queue_service.sdk.jobs.rows.values import (
    UNCALCULATED,
    BadCell,
    MapEntries,
    as_text,
    to_json_value,
)
from queue_service.templates import Cell, SemicolonCell, Template, decoded

WHOLE_ROW = "row"


class RowVariables:
    """Which of a table's columns a template reads, and under which names."""

    def __init__(self, template: Template, table: Table) -> None:
        names = sorted(template.names - {WHOLE_ROW})
        self.columns = {name: column for name in names if (column := table.find(name))}
        if table.format == "lines" and len(names) == 1:
            self.columns = dict(zip(names, table.columns, strict=False))
        self._aliases = {name: c for name, c in self.columns.items() if name != c}
        self._members = {
            name: found
            for name in names
            if name in {*self.columns, *template.indexed} and (found := _members_of(name, table))
        }
        self.missing = [name for name in names if name not in {*self.columns, *self._members}]
        self._indexed = template.indexed
        self._convert = _converter(table)
        self._is_workbook = table.format == "xlsx"
        members = (column for each in self._members.values() for column in each.values())
        self._used = [*self.columns.values(), *members]
        self._reads_row = WHOLE_ROW in template.names
        self._reads_all = WHOLE_ROW in template.names - template.indexed
        read = {column.partition(".")[0] for column in self._used}
        # A template that reads the status deals with failed rows itself.
        self._statuses = {
            answer: status
            for answer, status in earlier_answers(table.columns).items()
            if answer in read and status not in read
        }

    def failure(self, cells: dict[str, Any]) -> RowFailure | None:
        """Why the row can't run, if a cell that the template reads holds no real value."""
        for answer, status in self._statuses.items():
            if (ending := cells.get(status)) in ("failed", "truncated"):
                return RowFailure(
                    "earlier_failure",
                    f"`{answer}` is no whole answer, as `{status}` is {ending}. Run the earlier "
                    f"job again, or correct the row and set `{status}` to succeeded.",
                )
        for column in (cells if self._reads_all else self._used) if self._is_workbook else ():
            if isinstance(cell := cells[column], BadCell):
                what = f"the error {wording.quoted(cell)}."
                if cell == UNCALCULATED:
                    what = "a formula with no result. Open the workbook in Excel, and save it."
                return RowFailure("invalid_cell", f"The column {wording.quoted(column)} has {what}")
        return None

    def of(self, cells: dict[str, Any]) -> dict[str, Any]:
        """The variables that the template uses. If one is missing, all, for the error to list."""
        if not self._reads_row:
            with suppress(KeyError):
                cells = {column: cells[column] for column in self._used}
        row = _Object({column: self._convert(cell) for column, cell in cells.items()})
        row.unlisted = {name: row[c] for name, c in self._aliases.items() if c in row}
        variables = row | row.unlisted | {WHOLE_ROW: row}
        for name, columns in self._members.items():
            members = {key: row[column] for key, column in columns.items() if column in row}
            whole = variables.get(name, {})
            variables[name] = _with_members(whole, members, name in self._indexed)
        return variables


class _Object(dict[str, Any]):
    """A dict that also resolves the keys in `unlisted`, without iterating or printing them."""

    unlisted: dict[str, Any]

    def __missing__(self, key: str) -> Any:
        return self.unlisted[key]


class _TextWithMembers(Cell):
    """A cell `x` that is no object, beside columns such as `x.key`."""

    members: dict[str, Any]

    def __getitem__(self, key: Any) -> Any:
        return self.members[key] if isinstance(key, str) else super().__getitem__(key)


def _members_of(name: str, table: Table) -> dict[str, str]:
    """The columns that are called `name.KEY`, by key."""
    split = (column.partition(".") for column in table.columns)
    return {
        key: f"{parent}.{key}"
        for parent, _, key in split
        if key[:1].strip() and normalize_name(parent) == normalize_name(name)
    }


def _with_members(whole: Any, members: dict[str, Any], is_indexed: bool) -> Any:
    """Make `x.key` find the column `x.key`, which wins over `x` if someone has corrected it."""
    if not isinstance(own := decoded(whole), dict):
        if not is_indexed or isinstance(own, list):
            return whole
        text = _TextWithMembers(as_text(whole))
        text.members = members
        return text
    edited = {k: cell for k, cell in members.items() if as_text(cell) != as_text(own.get(k))}
    if not edited and not is_indexed:
        return whole
    merged = _Object(own | edited)
    merged.unlisted = getattr(own, "unlisted", {}) | dict.fromkeys(members)
    return merged


def _converter(table: Table) -> Callable[[Any], Any]:
    if table.format in ("csv", "tsv"):
        return SemicolonCell if table.style.delimiter == ";" else Cell
    if table.format == "xlsx":
        return _of_workbook
    return _of_parquet if table.format in ("parquet", "frame") else _of_json


def _of_workbook(value: Any) -> Any:
    """Text and empty cells act as in CSV, since a sheet may hold a number as text."""
    value = to_json_value(value)
    return Cell(value or "") if isinstance(value, str | None) else value


def _of_json(value: Any) -> Any:
    """Data frames write NaN for an empty cell."""
    return None if isinstance(value, float) and math.isnan(value) else value


def _of_parquet(value: Any) -> Any:
    """Convert a Parquet value. A struct has every row's fields, so its null ones are hidden."""
    if isinstance(value, dict):
        own = _Object({key: _of_parquet(item) for key, item in value.items() if item is not None})
        own.unlisted = dict.fromkeys(value)
        return own
    if isinstance(value, MapEntries):
        by_key = {as_text(key): _of_parquet(item) for key, item in value}
        if len(by_key) == len(value):
            return by_key
    if isinstance(value, list | tuple):
        return [_of_parquet(item) for item in value]
    if isinstance(value, float):
        return _of_json(value)
    return Cell(to_json_value(value)) if isinstance(value, Decimal) else to_json_value(value)
