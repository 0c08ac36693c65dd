"""The rows below a CSV file's header: which are skipped, which are mended, and which refused."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from queue_service.base import wording
from queue_service.tools.jobs.rows.errors import TableError
from queue_service.tools.jobs.rows.layout import Layout, is_comment
from queue_service.tools.jobs.rows.table import folded
from queue_service.tools.jobs.rows.text import MAX_CHARACTERS, Text

# Old programs end a file with Ctrl-Z, and a crash can leave NULs.
BLANK = " \t\r\n\xa0\0\x1a"
_RULE = re.compile(r"\s*(:?-{3,}:?)?\s*")
_QUOTING = 'Put a cell in quotes if it holds a separator, a line break or a quote, written as "".'

_SWALLOWED = (
    "A quoted cell holds lines that look like rows, as if two quotes were stray. "
    'Write each such quote as "" in a quoted cell. If the file is right, give --delimiter.'
)

_EMPTY = "Skipped {} with only empty cells"
_COMMENT = "Skipped {} with a comment or a code fence"
_REPEATED = "Skipped {} with the header again"
_RULED = "Skipped {} with only dashes"
_SHORT = "Filled {} with too few cells with empty ones"
_LONG = "Ignored empty cells beyond the header in {}"


class QuoteError(TableError):
    pass


@dataclass
class Oddities:
    """How many rows had each, and the first line that did."""

    counts: Counter[str] = field(default_factory=Counter)
    lines: dict[str, int] = field(default_factory=dict)

    def add(self, oddity: str, line: int) -> None:
        self.counts[oddity] += 1
        self.lines.setdefault(oddity, line)

    def notes(self) -> Iterator[str]:
        for oddity, count in self.counts.items():
            rows, first = ("1 row", "") if count == 1 else (f"{count:,} rows", "the first ")
            yield f"{oddity.format(rows)}, {first}on line {self.lines[oddity]}."


@dataclass(frozen=True)
class Records:
    text: Text
    layout: Layout
    has_quoting: bool = True

    def cells(self, oddities: Oddities) -> Iterator[tuple[int, list[str], bool]]:
        """Each row's line, its cells to the header's width, and whether it has several lines."""
        header, records = self.layout.header, self._records()
        width, key = len(header), next(i for i, name in enumerate(header) if name.strip())
        names = {name.strip().lower() for name in header} | {"", "```"}
        is_padded = self.layout.is_spaced and header[key].endswith(" ")
        below = next(records)[0] + 1
        short_line, short_cells = 0, 0
        for line, cells, is_tall in records:
            # One test lets the usual row through: nothing else is done a million times.
            is_usual = len(cells) == width and cells[key].strip(BLANK).lower() not in names
            if (not is_usual or line == below) and self._is_skipped(line, cells, below, oddities):
                continue
            if len(cells) != width:
                if line == short_line + 1 and short_cells + len(cells) == width + 1:
                    cause = "This row and the next have too few cells, as if one row were split."
                    raise self.text.error(short_line, f"{cause} {_QUOTING} Or fill the rows up.")
                short_line, short_cells = line, len(cells) if all(header) else 0
                cells = self._to_width(line, cells, oddities)
            if is_tall and not self.layout.is_given and self._looks_swallowed(cells):
                raise QuoteError(self.text.error(line, _SWALLOWED))
            yield line, [cell.rstrip(" ") for cell in cells] if is_padded else cells, is_tall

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
            cause = _quote_fault(str(error), start + end + 1, start + reader.line_num)
            raise QuoteError(self.text.error(start + end + 1, f"{cause} {_QUOTING}")) from None

    def _is_skipped(self, line: int, cells: list[str], below: int, oddities: Oddities) -> bool:
        header = self.layout.header
        if cells == [""] and len(header) == 1:
            return False  # A blank line has no cells. This is `""`, as pandas writes an empty cell.
        if not "".join(cells).strip(BLANK):
            if len(cells) > 1:
                oddities.add(_EMPTY, line)
        elif len(cells) == 1 and (cells[0] == "```" or (len(header) > 1 and is_comment(cells[0]))):
            oddities.add(_COMMENT, line)
        elif line == below and len(header) > 1 and all(map(_RULE.fullmatch, cells)):
            oddities.add(_RULED, line)
        elif self._repeats_header(line, cells):
            oddities.add(_REPEATED, line)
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
        found, names = ([folded(name) for name in row if name.strip()] for row in (cells, header))
        is_resized = len(cells) != len(header) and len(set(found) & set(names)) > 1
        if found != names and (is_resized or sorted(found) == sorted(names)):
            cause = "The header comes again, with other columns or in another order."
            raise self.text.error(line, f"{cause} Run the joined files one by one.")
        return found == names

    def _to_width(self, line: int, cells: list[str], oddities: Oddities) -> list[str]:
        width = len(self.layout.header)
        if len(cells) < width and (len(cells) > 1 or self.layout.width == 1):
            if any(self.layout.header[len(cells) :]):
                oddities.add(_SHORT, line)
            return cells + [""] * (width - len(cells))
        # In `1,Hello, world,` the extra cell is empty, but the others have moved.
        has_moved = any(cell[:1] == " " and cell.strip() for cell in cells[1:])
        if len(cells) > width and not has_moved and not "".join(cells[width:]).strip(BLANK):
            oddities.add(_LONG, line)
            return cells[:width]
        shown = wording.quoted(self.layout.delimiter.join(cells))
        count = "1 cell" if len(cells) == 1 else f"{len(cells):,} cells"
        raise self.text.error(
            line,
            f"The row has {count}, and the header on line {self.layout.start + 1} has {width}: "
            f"{shown}. {_QUOTING} Delete a line that is no row. "
            f"If {self.layout.delimiter!r} is not the separator, give --delimiter.",
        )

    def _looks_swallowed(self, cells: list[str]) -> bool:
        """Two stray quotes in one column make valid CSV of the rows between them."""
        delimiter, gaps = self.layout.delimiter, len(cells) - 1
        lines = delimiter.join(cells).splitlines()
        if not gaps or any(one.count(delimiter) != gaps for one in lines):
            return False
        # Prose has a space after a comma, and its lines don't all start with a number.
        is_numbered = all(one.partition(delimiter)[0].isdigit() for one in lines)
        is_prose = any(f"{delimiter} " in one for one in lines)
        return is_numbered or ((len(lines) - 1) * gaps > 1 and not is_prose)


def _quote_fault(error: str, first: int, last: int) -> str:
    if "field limit" in error:
        return f"A cell is over the limit of {MAX_CHARACTERS:,} characters, or a quote is unclosed."
    if "end of data" in error:
        return "A quote opens in this row and is never closed."
    if first == last:
        return "A quoted cell goes on after its closing quote."
    return f"A quote opens in this row and is not closed, or is closed wrongly on line {last}."
