"""Read a workbook's sheet as a table. It is parsed once, into a temporary file."""

import csv
import io
import itertools
import pickle
import tempfile
import weakref
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from queue_service.base import wording
from queue_service.sdk.jobs.rows.csv_layout import MAX_TITLE_LINES, layout_of_lines
from queue_service.sdk.jobs.rows.csv_reading import BLANK, RowNotes, name_columns, with_line_feeds
from queue_service.sdk.jobs.rows.table import (
    CsvStyle,
    NumberFormat,
    Row,
    SheetStyle,
    Table,
    TableError,
    normalize_name,
)
from queue_service.sdk.jobs.rows.values import as_text
from queue_service.sdk.jobs.rows.xlsx_book import Book, Merge, Sheet, SheetRow, open_book

_SAMPLE_ROWS = MAX_TITLE_LINES + 20
_SAMPLE_CELL = 200
_REPEATED = "Skipped {} with the header again"
_MERGED = "Repeated the value of a merged cell in {}"


class _Header(NamedTuple):
    """The row that names a sheet's columns."""

    number: int
    names: dict[int, str]
    matches: int
    is_doubtful: bool
    title: list[int]
    """The rows above it that are not empty."""


class _SpooledRows:
    """A sheet's rows on disk. Several readers may take turns."""

    def __init__(self, rows: Iterable[SheetRow]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for row in rows:
            pickle.dump(tuple(row), self._file)
        self._end = self._file.tell()

    def __iter__(self) -> Iterator[SheetRow]:
        at = 0
        while at < self._end:
            self._file.seek(at)
            row = SheetRow(*pickle.load(self._file))
            at = self._file.tell()
            yield row


def open_workbook(path: Path, wanted: Collection[str], sheet_name: str | None) -> Table:
    notes: list[str] = []
    with open_book(path) as book:
        if sheet_name is None:
            sheet = _likeliest_sheet(path, book, wanted, notes)
        else:
            sheet = _named_sheet(path, book, sheet_name)
        spool = _SpooledRows(book.rows(sheet))
    where = f"{path}, sheet {wording.quoted(sheet.name)}"
    sheet.merges.sort()
    if (header := _find_header(_unmerged(spool, sheet.merges, 0, RowNotes()), wanted)) is None:
        raise TableError(f"{where} is empty: it has no columns and no rows.")
    if header.is_doubtful and not wanted:
        raise TableError(
            f"{where}, row {header.number}: This row may be the header, or a title or data. Name "
            "one of the columns, in the template or with --id-column, to show which is the header."
        )
    if header.title:
        first, last = header.title[0], header.title[-1]
        skipped = f"row {first}" if first == last else f"rows {first} to {last}"
        notes.append(f"Took row {header.number} as the header, and skipped {skipped}.")
    if sheet.hidden_rows:
        notes.append(f"Rows that are hidden or filtered out run too: {sheet.hidden_rows:,}.")
    return _table(path, where, sheet, header, spool, wanted, notes)


def _table(
    path: Path,
    where: str,
    sheet: Sheet,
    header: _Header,
    spool: _SpooledRows,
    wanted: Collection[str],
    notes: list[str],
) -> Table:
    def body(row_notes: RowNotes) -> Iterator[SheetRow]:
        for row in _unmerged(spool, sheet.merges, header.number, row_notes):
            if row.number <= header.number or all(map(_is_blank, row.values.values())):
                continue
            if _repeats(header, row, where):
                row_notes.add(_REPEATED, row.number)
            else:
                yield row

    row_notes, count, used = RowNotes(), 0, set(header.names)
    formats: dict[int, NumberFormat | None] = {}
    for row in body(row_notes):
        count += 1
        if not row.values.keys() <= used:
            used.update(index for index, value in row.values.items() if not _is_blank(value))
        for index, number_format in row.formats.items():
            if formats.setdefault(index, number_format) != number_format:
                formats[index] = None
    notes.extend(row_notes.notes("in row"))
    indexes = sorted(used)
    names = [header.names.get(index, "") for index in range(indexes[-1] + 1)]
    columns = name_columns(names, indexes, wanted, notes, f"{where}, row {header.number}")

    def rows() -> Iterator[Row]:
        for row in body(RowNotes()):
            values = dict(zip(columns, map(row.values.get, indexes), strict=True))
            yield with_line_feeds(row.number, values)

    shared = {name: f for name, i in zip(columns, indexes, strict=True) if (f := formats.get(i))}
    style = CsvStyle(has_bom=True, header=tuple(names[index] for index in indexes))
    return Table(path, "xlsx", columns, count, rows, notes, style, SheetStyle(sheet.name, shared))


def _named_sheet(path: Path, book: Book, name: str) -> Sheet:
    for sheet in book.sheets:
        if sheet.name.strip().casefold() == name.strip().casefold():
            return sheet
    visible = [sheet for sheet in book.sheets if sheet.is_visible]
    if name.isdecimal() and 1 <= int(name) <= len(visible):
        return visible[int(name) - 1]
    known = (sheet.name for sheet in book.sheets)
    raise TableError(f"--sheet: {wording.unknown('sheet', name, known)} (in {path})")


def _likeliest_sheet(path: Path, book: Book, wanted: Collection[str], notes: list[str]) -> Sheet:
    """The only visible sheet with cells, or else the one that has most of the wanted columns."""
    found: list[tuple[int, Sheet]] = []
    for sheet in book.sheets:
        with closing(book.rows(sheet)) as rows:
            if sheet.is_visible and (header := _find_header(rows, wanted)):
                found.append((header.matches, sheet))
    if not found:
        hidden = [wording.quoted(sheet.name) for sheet in book.sheets if not sheet.is_visible]
        advice = f" To read a hidden one, give --sheet {hidden[0]}." if hidden else ""
        raise TableError(f"{path} is empty: no visible sheet has cells.{advice}")
    most = max(matches for matches, _ in found)
    best = [sheet for matches, sheet in found if matches == most]
    if len(best) > 1:
        names = ", ".join(wording.quoted(sheet.name) for sheet in best[:12])
        raise TableError(f"{path}: The rows could be in the sheets {names}. Choose with --sheet.")
    if len(found) > 1:
        notes.append(f"Read the sheet {wording.quoted(best[0].name)}. For another, give --sheet.")
    return best[0]


def _find_header(rows: Iterator[SheetRow], wanted: Collection[str]) -> _Header | None:
    """Find the header as in the CSV that Excel would save of the first rows."""
    filled = (row for row in rows if not all(map(_is_blank, row.values.values())))
    if not (sample := list(itertools.islice(filled, _SAMPLE_ROWS))):
        return None
    indexes = sorted({index for row in sample for index in row.values})
    lines: list[tuple[SheetRow, str]] = []
    for before, row in itertools.pairwise([sample[0], *sample]):
        if row.number > before.number + 1:
            lines.append((row, "\n"))
        lines.append((row, _as_line(map(row.values.get, indexes))))
    layout = layout_of_lines([line for _, line in lines], wanted, "\t")
    row = lines[layout.start][0] if layout else sample[0]
    names = {index: as_text(value).strip() for index, value in row.values.items()}
    return _Header(
        row.number,
        {index: name for index, name in names.items() if name},
        layout.matches if layout else 0,
        layout.is_doubtful if layout else True,
        [above.number for above in sample if above.number < row.number],
    )


def _as_line(values: Iterable[Any]) -> str:
    line = io.StringIO()
    cells = (" ".join(as_text(value)[:_SAMPLE_CELL].split()) for value in values)
    csv.writer(line, delimiter="\t").writerow(cells)
    return line.getvalue()


def _unmerged(
    rows: Iterable[SheetRow], merges: list[Merge], header: int, row_notes: RowNotes
) -> Iterator[SheetRow]:
    """Give each row the value of a merged cell that starts above it, and below the header."""
    upcoming = (merge for merge in merges if merge.first > header)
    merge = next(upcoming, None)
    current: dict[int, tuple[int, Any]] = {}
    for row in rows:
        if current := {column: each for column, each in current.items() if each[0] >= row.number}:
            row.values.update((column, value) for column, (_, value) in current.items())
            row_notes.add(_MERGED, row.number)
        while merge and merge.first <= row.number:
            if merge.first == row.number and merge.column in row.values:
                current[merge.column] = merge.last, row.values[merge.column]
            merge = next(upcoming, None)
        yield row


def _repeats(header: _Header, row: SheetRow, where: str) -> bool:
    """Whether the row is the header again, as in sheets that were pasted below each other."""
    if row.formats or len(row.values) != len(header.names) or len(header.names) == 1:
        return False
    size = sum(len(value) for value in row.values.values() if isinstance(value, str))
    if size > 2 * sum(map(len, header.names.values())):
        return False
    found, names = (
        {index: normalize_name(as_text(name)) for index, name in cells.items()}
        for cells in (row.values, header.names)
    )
    if found != names and sorted(found.values()) == sorted(names.values()):
        raise TableError(
            f"{where}, row {row.number}: The header comes again, in another order. "
            "Put each table on a sheet of its own."
        )
    return found == names


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and not value.strip(BLANK)
