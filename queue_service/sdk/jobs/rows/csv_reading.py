"""Read CSV and TSV. Every row is checked before the first is used."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from queue_service.base import wording
from queue_service.base.formulas import unescape_formula
from queue_service.sdk.jobs.rows.csv_layout import NO_DELIMITER, CsvLayout, is_comment
from queue_service.sdk.jobs.rows.table import (
    MAX_COLUMNS,
    CsvStyle,
    Format,
    Row,
    Table,
    TableError,
    normalize_name,
    unique_name,
)
from queue_service.sdk.jobs.rows.text import MAX_CHARACTERS, TextFile

_RETURN = re.compile(r"\r\n?")
_OUTPUT_COLUMNS = {"answer", "status", "error"}
"""A file with these columns was written by `run`, which added the apostrophes before formulas."""

# Old programs end a file with Ctrl-Z, and a crash can leave NULs.
BLANK = " \t\r\n\xa0\0\x1a"
_RULE = re.compile(r"\s*(:?-{3,}:?)?\s*")
_QUOTING = 'Put a cell in quotes if it holds a separator, a line break or a quote, written as "".'

_STRAY_QUOTES = (
    "A quoted cell holds lines that look like rows, as if two quotes were stray. "
    'Write each such quote as "" in a quoted cell. If the file is right, give --delimiter.'
)

_EMPTY = "Skipped {} with only empty cells"
_COMMENT = "Skipped {} with a comment or a code fence"
_REPEATED = "Skipped {} with the header again"
_RULED = "Skipped {} with only dashes"
_SHORT = "Filled {} that had too few cells with empty ones"
_LONG = "Ignored empty cells beyond the header in {}"


def open_delimited(
    text: TextFile, layout: CsvLayout, wanted: Collection[str], notes: list[str]
) -> Table:
    """Check the whole file and return its table. What was skipped is added to `notes`."""
    if len(layout.header) > MAX_COLUMNS:
        raise text.error(
            layout.start + 1, f"It has more than the limit of {MAX_COLUMNS:,} columns."
        )
    if layout.is_doubtful and not wanted:
        raise text.error(
            layout.start + 1,
            "This line may be the header, or a title or a row. Name one of the columns, in the "
            "template or with --id-column, to show which line is the header.",
        )
    if title := [n for n, line in _above(text, layout) if line.strip(f"{BLANK},;|")]:
        lines = f"line {title[0]}" if len(title) == 1 else f"lines {title[0]} to {title[-1]}"
        notes.append(f"Took line {layout.start + 1} as the header, and skipped {lines}.")
    if layout.is_spaced:
        notes.append("Ignored the spaces next to separators.")
    reader, count, unused = _check(CsvRecords(text, layout), notes)
    indexes = [index for index in range(len(layout.header)) if index not in unused]
    columns = name_columns(
        layout.header, indexes, wanted, notes, f"{text.path}, line {layout.start + 1}"
    )
    is_escaped = _OUTPUT_COLUMNS.issubset(map(normalize_name, columns))

    def rows() -> Iterator[Row]:
        for line, cells, is_multiline in reader.cells(RowNotes()):
            if is_escaped:
                cells = list(map(unescape_formula, cells))
            values = dict(
                zip(columns, [cells[p] for p in indexes] if unused else cells, strict=True)
            )
            yield with_line_feeds(line, values) if is_multiline else Row(line, values)

    style = CsvStyle(
        "," if layout.delimiter == NO_DELIMITER else layout.delimiter,
        layout.newline,
        has_bom=text.encoding != "utf-8",
        declares_delimiter=layout.is_declared,
        header=tuple(layout.header[index].strip() for index in indexes),
    )
    file_format: Format = "tsv" if layout.delimiter == "\t" else "csv"
    return Table(text.path, file_format, columns, count, rows, notes, style)


def with_line_feeds(line: int, cells: dict[str, Any]) -> Row:
    """A row whose line breaks are line feeds, whichever system saved it."""
    changed = {
        name: _RETURN.sub("\n", cell)
        for name, cell in cells.items()
        if isinstance(cell, str) and "\r" in cell
    }
    return Row(line, cells | changed, cells) if changed else Row(line, cells)


class QuoteError(TableError):
    """A file's quotes don't follow CSV's rules."""


@dataclass
class RowNotes:
    """Counts the rows that were skipped or adjusted, with the first line of each kind."""

    counts: Counter[str] = field(default_factory=Counter)
    lines: dict[str, int] = field(default_factory=dict)

    def add(self, kind: str, line: int) -> None:
        self.counts[kind] += 1
        self.lines.setdefault(kind, line)

    def notes(self, place: str = "on line") -> Iterator[str]:
        for kind, count in self.counts.items():
            rows, first = ("1 row", "") if count == 1 else (f"{count:,} rows", "the first ")
            yield f"{kind.format(rows)}, {first}{place} {self.lines[kind]}."


@dataclass(frozen=True)
class CsvRecords:
    """Reads the rows below the header, and skips, pads or rejects the irregular ones."""

    text: TextFile
    layout: CsvLayout
    has_quoting: bool = True

    def cells(self, row_notes: RowNotes) -> Iterator[tuple[int, list[str], bool]]:
        """Yield each row's line, its cells at the header's width, and whether it is multiline."""
        header, records = self.layout.header, self._records()
        width, key = len(header), next(i for i, name in enumerate(header) if name.strip())
        names = {name.strip().lower() for name in header} | {"", "```"}
        is_padded = self.layout.is_spaced and header[key].endswith(" ")
        below = next(records)[0] + 1
        short_line, short_cells = 0, 0
        for line, cells, is_multiline in records:
            # The fast path: an ordinary row costs only this test.
            is_usual = len(cells) == width and cells[key].strip(BLANK).lower() not in names
            if (not is_usual or line == below) and self._is_skipped(line, cells, below, row_notes):
                continue
            if len(cells) != width:
                if line == short_line + 1 and short_cells + len(cells) == width + 1:
                    cause = "This row and the next have too few cells, as if one row were split."
                    raise self.text.error(short_line, f"{cause} {_QUOTING} Or add the empty cells.")
                short_line, short_cells = line, len(cells) if all(header) else 0
                cells = self._to_width(line, cells, row_notes)
            if is_multiline and not self.layout.is_given and self._has_stray_quotes(cells):
                raise QuoteError(self.text.error(line, _STRAY_QUOTES))
            yield line, [cell.rstrip(" ") for cell in cells] if is_padded else cells, is_multiline

    def _records(self) -> Iterator[tuple[int, list[str], bool]]:
        start, end = self.layout.start, 0
        reader = csv.reader(
            islice(self.text.lines(), start, None),
            delimiter=self.layout.delimiter,
            skipinitialspace=self.layout.is_spaced,
            quoting=csv.QUOTE_MINIMAL if self.has_quoting else csv.QUOTE_NONE,
            strict=True,
        )
        try:
            for cells in reader:
                first, end = end + 1, reader.line_num
                yield start + first, cells, end > first
        except csv.Error as error:
            cause = _quote_problem(str(error), start + end + 1, start + reader.line_num)
            raise QuoteError(self.text.error(start + end + 1, f"{cause} {_QUOTING}")) from None

    def _is_skipped(self, line: int, cells: list[str], below: int, row_notes: RowNotes) -> bool:
        header = self.layout.header
        if cells == [""] and len(header) == 1:
            return False  # A blank line has no cells. This is `""`, as pandas writes an empty cell.
        if not "".join(cells).strip(BLANK):
            if len(cells) > 1:
                row_notes.add(_EMPTY, line)
        elif len(cells) == 1 and (cells[0] == "```" or (len(header) > 1 and is_comment(cells[0]))):
            row_notes.add(_COMMENT, line)
        elif line == below and len(header) > 1 and all(map(_RULE.fullmatch, cells)):
            row_notes.add(_RULED, line)
        elif self._repeats_header(line, cells):
            row_notes.add(_REPEATED, line)
        else:
            return False
        return True

    def _repeats_header(self, line: int, cells: list[str]) -> bool:
        header = self.layout.header
        if len(header) == 1:
            if cells == header:
                cause = "This is the header again, or a row with the same text."
                raise self.text.error(line, f"{cause} Delete the line, or rename the column.")
            return False
        if sum(map(len, cells)) > 2 * sum(map(len, header)) + len(cells):
            return False
        found, names = (
            [normalize_name(name) for name in row if name.strip()] for row in (cells, header)
        )
        is_resized = len(cells) != len(header) and len(set(found) & set(names)) > 1
        if found != names and (is_resized or sorted(found) == sorted(names)):
            cause = "The header comes again, with other columns or in another order."
            raise self.text.error(line, f"{cause} Run the joined files one by one.")
        return found == names

    def _to_width(self, line: int, cells: list[str], row_notes: RowNotes) -> list[str]:
        width = len(self.layout.header)
        if len(cells) < width and (len(cells) > 1 or self.layout.width == 1):
            if any(self.layout.header[len(cells) :]):
                row_notes.add(_SHORT, line)
            return cells + [""] * (width - len(cells))
        # In `1,Hello, world,` the extra cell is empty, but the others have moved.
        has_moved = any(cell[:1] == " " and cell.strip() for cell in cells[1:])
        if len(cells) > width and not has_moved and not "".join(cells[width:]).strip(BLANK):
            row_notes.add(_LONG, line)
            return cells[:width]
        shown = wording.quoted(self.layout.delimiter.join(cells))
        count = "1 cell" if len(cells) == 1 else f"{len(cells):,} cells"
        raise self.text.error(
            line,
            f"The row has {count}, and the header on line {self.layout.start + 1} has {width}: "
            f"{shown}. {_QUOTING} If the line is not a row, delete it. "
            f"If {self.layout.delimiter!r} is not the separator, give --delimiter.",
        )

    def _has_stray_quotes(self, cells: list[str]) -> bool:
        """Whether two stray quotes in a column seem to have joined several rows into one cell."""
        delimiter, gaps = self.layout.delimiter, len(cells) - 1
        lines = delimiter.join(cells).splitlines()
        if not gaps or any(one.count(delimiter) != gaps for one in lines):
            return False
        # Prose has a space after a comma, and its lines don't all start with a number.
        is_numbered = all(one.partition(delimiter)[0].isdigit() for one in lines)
        is_prose = any(f"{delimiter} " in one for one in lines)
        return is_numbered or ((len(lines) - 1) * gaps > 1 and not is_prose)


def _above(text: TextFile, layout: CsvLayout) -> Iterator[tuple[int, str]]:
    return islice(enumerate(text.lines(), 1), layout.is_declared, layout.start)


def _check(reader: CsvRecords, notes: list[str]) -> tuple[CsvRecords, int, set[int]]:
    """Read every row. Returns a reader that works, the row count, and the blank unnamed columns."""
    row_notes, count = RowNotes(), 0
    unused = {index for index, name in enumerate(reader.layout.header) if not name.strip()}
    try:
        for _, cells, _ in reader.cells(row_notes):
            count += 1
            if unused:
                unused = {index for index in unused if not cells[index].strip()}
    except QuoteError as error:
        # Databases and scripts write TSV with no quoting, so a cell may start with a quote.
        if reader.layout.delimiter != "\t" or not reader.has_quoting:
            raise
        notes.append("Read quotes as ordinary characters, since they don't pair up as in CSV.")
        try:
            return _check(replace(reader, has_quoting=False), notes)
        except TableError:
            raise error from None
    notes.extend(row_notes.notes())
    return reader, count, unused


def name_columns(
    header: list[str], indexes: list[int], wanted: Collection[str], notes: list[str], where: str
) -> list[str]:
    """Give each column at these indexes a name of its own. `where` is the header's place."""
    taken, needed = set(map(normalize_name, header)), set(map(normalize_name, wanted))
    columns: dict[str, int] = {}
    for number in (index + 1 for index in indexes):
        name = original = header[number - 1].strip()
        if name in columns and normalize_name(name) in needed:
            cause = f"Columns {columns[name]} and {number} are both {wording.quoted(name)}."
            raise TableError(f"{where}: {cause} Rename one.")
        if not name or name in columns:
            name = unique_name(name or f"column_{number}", taken)
            why = "repeats a name" if original else "has no name"
            notes.append(f"Column {number} {why}, so it is called {wording.quoted(name)}.")
        columns[name] = number
    return list(columns)


def _quote_problem(error: str, first: int, last: int) -> str:
    if "field limit" in error:
        return f"A cell is over the limit of {MAX_CHARACTERS:,} characters, or a quote is unclosed."
    if "end of data" in error:
        return "A quote opens in this row and is never closed."
    if first == last:
        return "A quoted cell continues after its closing quote."
    return f"A quote opens in this row and is not closed, or is closed wrongly on line {last}."
