"""Reading CSV and TSV, with a check of every row before the first is used."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice

from queue_service.base import wording
from queue_service.tools.jobs.rows import formulas
from queue_service.tools.jobs.rows.errors import TableError
from queue_service.tools.jobs.rows.layout import NO_DELIMITER, Layout
from queue_service.tools.jobs.rows.records import BLANK, Oddities, QuoteError, Records
from queue_service.tools.jobs.rows.table import (
    MAX_COLUMNS,
    Format,
    Row,
    Style,
    Table,
    folded,
    free_name,
)
from queue_service.tools.jobs.rows.text import Text

_RETURN = re.compile(r"\r\n?")
_OF_OUR_OUTPUT = {"answer", "status", "error"}
"""A file with these columns was written by `run`, so the apostrophes before formulas are ours."""


def open_delimited(text: Text, layout: Layout, wanted: Collection[str], notes: list[str]) -> Table:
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
    reader, count, unused = _check(Records(text, layout), notes)
    places = [place for place in range(len(layout.header)) if place not in unused]
    columns = _columns(text, layout, places, wanted, notes)
    is_escaped = _OF_OUR_OUTPUT.issubset(map(folded, columns))

    def rows() -> Iterator[Row]:
        for line, cells, is_tall in reader.cells(Oddities()):
            if is_escaped:
                cells = list(map(formulas.unescaped, cells))
            values = dict(
                zip(columns, [cells[p] for p in places] if unused else cells, strict=True)
            )
            if is_tall and any("\r" in cell for cell in cells):
                yield Row(line, {name: _RETURN.sub("\n", v) for name, v in values.items()}, values)
            else:
                yield Row(line, values)

    style = Style(
        "," if layout.delimiter == NO_DELIMITER else layout.delimiter,
        layout.newline,
        has_mark=text.encoding != "utf-8",
        declares_delimiter=layout.is_declared,
        header=tuple(layout.header[place].strip() for place in places),
    )
    form: Format = "tsv" if layout.delimiter == "\t" else "csv"
    return Table(text.path, form, columns, count, rows, notes, style)


def _above(text: Text, layout: Layout) -> Iterator[tuple[int, str]]:
    return islice(enumerate(text.lines(), 1), layout.is_declared, layout.start)


def _check(reader: Records, notes: list[str]) -> tuple[Records, int, set[int]]:
    """The reader that gets to the end, the number of rows, and the columns with nothing in them."""
    oddities, count = Oddities(), 0
    unused = {place for place, name in enumerate(reader.layout.header) if not name.strip()}
    try:
        for _, cells, _ in reader.cells(oddities):
            count += 1
            if unused:
                unused = {place for place in unused if not cells[place].strip()}
    except QuoteError as error:
        # Databases and scripts write TSV with no quoting, so a cell may start with a quote.
        if reader.layout.delimiter != "\t" or not reader.has_quoting:
            raise
        notes.append("Read quotes as ordinary characters, since they don't pair up as in CSV.")
        try:
            return _check(replace(reader, has_quoting=False), notes)
        except TableError:
            raise error from None
    notes.extend(oddities.notes())
    return reader, count, unused


def _columns(
    text: Text, layout: Layout, places: list[int], wanted: Collection[str], notes: list[str]
) -> list[str]:
    taken, needed = set(map(folded, layout.header)), set(map(folded, wanted))
    columns: dict[str, int] = {}
    for number in (place + 1 for place in places):
        name = spelt = layout.header[number - 1].strip()
        if name in columns and folded(name) in needed:
            cause = f"Columns {columns[name]} and {number} are both {wording.quoted(name)}."
            raise text.error(layout.start + 1, f"{cause} Rename one.")
        if not name or name in columns:
            name = free_name(name or f"column_{number}", taken)
            why = "repeats a name" if spelt else "has no name"
            notes.append(f"Column {number} {why}, so it goes by {wording.quoted(name)}.")
        columns[name] = number
    return list(columns)
