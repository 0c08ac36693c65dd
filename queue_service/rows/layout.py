"""Finding the separator and the header in the first lines of a CSV file."""

import csv
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from queue_service.rows.errors import TableError
from queue_service.rows.table import folded
from queue_service.rows.text import MAX_CHARACTERS, Text

MAX_TITLE_LINES = 100
NO_DELIMITER = "\udfff"
"""For a file of one column. No decoded text holds half of a character."""

_DELIMITERS = ",;\t|"
_SPELT = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}
_DECLARATION = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*\s*', re.IGNORECASE)
_COMMENT = re.compile(r"#[^,;\t|\r\n]|// ")
_NUMBER = re.compile(r"[-+]?\d[\d.,:/-]*")
_SAMPLE_ROWS = 20
_SAMPLE_CHARACTERS = 1 << 18


@dataclass(frozen=True)
class Layout:
    delimiter: str
    start: int
    """How many lines are above the header."""
    header: list[str]
    matches: int
    """How many of the wanted names the header has."""
    fits: bool
    """Whether most of the next rows have as many cells as the header."""
    is_spaced: bool
    """Whether a space follows each separator."""
    is_comment: bool
    newline: str
    is_declared: bool = False

    @property
    def width(self) -> int:
        return sum(1 for name in self.header if name.strip())


def find_layout(text: Text, wanted: Collection[str], delimiter: str | None) -> Layout | None:
    """The likeliest way to read the file, if it has any text."""
    # The limit is the process's, and 128 KiB to begin with.
    csv.field_size_limit(max(MAX_CHARACTERS, csv.field_size_limit()))
    lines = list(_first_lines(text))
    if declared := lines and _DECLARATION.fullmatch(lines[0]):
        lines[0], delimiter = "\n", delimiter or declared[1]
    if not any(line.strip(f" \r\n{_DELIMITERS}") for line in lines):
        return None
    names = set(map(folded, wanted))
    delimiters = _one_character(delimiter) if delimiter else _DELIMITERS
    layouts = [layout for one in delimiters for layout in _candidates(lines, one, names)]
    if not (layouts := _without_false_single_columns(layouts)):
        return None
    top = min(layout.start for layout in layouts)
    best = max((one for one in layouts if one.start == top or _is_likely(one)), key=_rank)
    if len(best.header) == 1 and not delimiter:
        best = replace(best, delimiter=NO_DELIMITER)
    return replace(best, is_declared=bool(declared))


def is_comment(line: str) -> bool:
    return bool(_COMMENT.match(line))


def _one_character(delimiter: str) -> str:
    if len(character := _SPELT.get(delimiter.lower(), delimiter)) != 1 or character in '"\r\n':
        raise TableError(f"{delimiter!r} can't be the delimiter. Give one character, or 'tab'.")
    return character


def _first_lines(text: Text) -> Iterator[str]:
    size = count = 0
    for line in text.lines():
        yield line
        size, count = size + len(line), count + bool(line.strip())
        if size > _SAMPLE_CHARACTERS or count > MAX_TITLE_LINES + _SAMPLE_ROWS:
            return


def _candidates(lines: list[str], delimiter: str, wanted: set[str]) -> Iterator[Layout]:
    """Each line that could be the header, because those above it could be a title."""
    starts = (start for start, line in enumerate(lines) if line.strip(f" \r\n{_DELIMITERS}"))
    seen: set[frozenset[str]] = set()
    widest = block = 0
    previous = -1
    for start in islice(starts, MAX_TITLE_LINES + 1):
        # What an empty row parts from the table, such as `Exported,today`, may have any width.
        if start > previous + 1 and block <= _SAMPLE_ROWS // 2:
            widest = 0
        layout = _layout(lines, start, delimiter, wanted)
        names = frozenset(map(folded, layout.header))
        is_below_title = widest < max(layout.width, 2) and (layout.matches or block < _SAMPLE_ROWS)
        if layout.width and names not in seen and (is_below_title or layout.matches > 1):
            yield layout
        seen.add(names)
        previous = start
        if not layout.is_comment:
            widest, block = max(widest, layout.width), block + 1


def _layout(lines: list[str], start: int, delimiter: str, wanted: set[str]) -> Layout:
    header = next(csv.reader(lines[start:], delimiter=delimiter))
    gaps = [name.startswith(" ") for name in header[1:] if name]
    is_spaced = bool(gaps) and all(gaps)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=is_spaced)
    header, *rows = islice(filter(None, reader), _SAMPLE_ROWS)
    alike = sum(len(row) == len(header) for row in rows)
    return Layout(
        delimiter,
        start,
        header,
        matches=len(wanted.intersection(map(folded, header))),
        fits=2 * alike > len(rows),
        is_spaced=is_spaced,
        is_comment=is_comment(lines[start]),
        newline="\r\n" if lines[start].endswith("\r\n") else "\n",
    )


def _without_false_single_columns(layouts: list[Layout]) -> list[Layout]:
    """Any line is one column under a separator that it lacks."""
    split = {layout.start for layout in layouts if len(layout.header) > 1}
    return [one for one in layouts if len(one.header) > 1 or one.matches or one.start not in split]


def _is_likely(layout: Layout) -> bool:
    """Whether there is reason enough to skip the lines above it."""
    has_numbers = any(_NUMBER.fullmatch(name.strip()) for name in layout.header)
    if layout.matches:
        return layout.matches > 1 or not has_numbers or layout.width > 2
    return layout.fits and layout.width > 1 and not has_numbers and not layout.is_spaced


def _rank(layout: Layout) -> tuple[int, ...]:
    is_table = layout.fits and layout.width > 1
    return layout.matches, not layout.is_comment, is_table, layout.width, -layout.start
