"""Write a workbook with one sheet, one row at a time. Text is always written as text."""

import datetime
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from typing import Any, BinaryIO

from xlsxwriter import Workbook  # type: ignore[import-untyped]
from xlsxwriter.exceptions import FileCreateError  # type: ignore[import-untyped]

from queue_service.base.formulas import escape_formula
from queue_service.sdk.jobs.rows.kinds import Kind
from queue_service.sdk.jobs.rows.table import NumberFormat, Row, Table
from queue_service.sdk.jobs.rows.values import as_text, replace_surrogates

_FIRST_DAY = datetime.date(1900, 3, 1)
"""Excel has no dates before 1900, and counts the days before this one wrongly."""
_TIME_FORMATS = {
    datetime.date: "yyyy-mm-dd",
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
    datetime.time: "hh:mm:ss",
    datetime.timedelta: "[h]:mm:ss",
}
_MEASURED_ROWS = 100
_WIDTHS = (8, 60)


class _SheetWriter:
    """Writes the cells of a sheet, and sizes its columns to the first rows."""

    def __init__(self, book: Any, table: Table, header: list[str]) -> None:
        self._book, self._sheet = book, book.add_worksheet(_sheet_name(table.sheet.name))
        self._formats: dict[NumberFormat, Any] = {}
        self._own = [table.sheet.number_formats.get(name) for name in table.columns]
        self._own += [None] * (len(header) - len(self._own))
        self._widths = [len(name) + 2 for name in header]
        self._row = 0
        # With this prefix, text stays text even after someone edits the cell.
        self._quoted = book.add_format({"quote_prefix": True})
        bold = book.add_format({"bold": True, "quote_prefix": True})
        for column, name in enumerate(header):
            self._sheet.write_string(0, column, replace_surrogates(name), bold)

    def write(self, cells: list[Any]) -> None:
        self._row += 1
        for column, cell in enumerate(cells):
            if cell is not None:
                self._write_cell(column, cell)
        if self._row <= _MEASURED_ROWS:
            self._widths = list(map(max, self._widths, map(len, map(as_text, cells))))

    def finish(self) -> None:
        for column, width in enumerate(self._widths):
            self._sheet.set_column(column, column, min(max(width + 2, _WIDTHS[0]), _WIDTHS[1]))
        self._sheet.freeze_panes(1, 0)
        self._sheet.autofilter(0, 0, self._row, len(self._widths) - 1)

    def _write_cell(self, column: int, cell: Any) -> None:
        sheet, place, own = self._sheet, (self._row, column), self._own[column]
        if isinstance(cell, bool):
            sheet.write_boolean(*place, cell)
        elif _is_exact_number(cell):
            sheet.write_number(*place, cell, self._format(own) if own else None)
        elif _is_exact_time(cell):
            usual = next(_TIME_FORMATS[kind] for kind in type(cell).mro() if kind in _TIME_FORMATS)
            sheet.write_datetime(*place, cell, self._format(own or usual))
        elif text := as_text(cell):
            is_ambiguous = text[0] in "+0123456789" or escape_formula(text) != text
            text = text if text.isascii() else replace_surrogates(text)
            sheet.write_string(*place, text, self._quoted if is_ambiguous else None)

    def _format(self, number_format: NumberFormat) -> Any:
        if number_format not in self._formats:
            self._formats[number_format] = self._book.add_format({"num_format": number_format})
        return self._formats[number_format]


@contextmanager
def xlsx_writer(
    file: BinaryIO, table: Table, added: dict[str, Kind]
) -> Iterator[Callable[[Row, list[Any]], None]]:
    with tempfile.TemporaryDirectory() as folder:
        book = Workbook(file, {"constant_memory": True, "tmpdir": folder, "use_zip64": True})
        sheet = _SheetWriter(book, table, [*(table.style.header or table.columns), *added])

        def put(row: Row, more: list[Any]) -> None:
            sheet.write([*map((row.saved or row.values).get, table.columns), *more])

        try:
            yield put
            sheet.finish()
        except BaseException:
            # Only this closes the sheet's temporary file.
            with suppress(Exception):
                book.close()
            raise
        try:
            book.close()
        except FileCreateError as error:
            raise error.args[0] from None


def _sheet_name(name: str) -> str | None:
    """Other programs allow names that Excel doesn't."""
    return "".join(c for c in name if c not in "[]:*?/\\")[:31].strip("'") or None


def _is_exact_number(cell: object) -> bool:
    """Excel keeps 15 digits. A longer number, such as an id, is written as text."""
    if isinstance(cell, int):
        return abs(cell) < 1e15
    if isinstance(cell, Decimal):
        return cell.is_finite() and Decimal(f"{cell:.15g}") == cell
    return isinstance(cell, float) and math.isfinite(cell)


def _is_exact_time(cell: object) -> bool:
    """Excel has no time zones and no microseconds."""
    if isinstance(cell, datetime.timedelta):
        return cell.days >= 0
    if not isinstance(cell, datetime.date | datetime.time):
        return False
    if getattr(cell, "tzinfo", None) or getattr(cell, "microsecond", 0) % 1000:
        return False
    return isinstance(cell, datetime.time) or cell.toordinal() >= _FIRST_DAY.toordinal()
