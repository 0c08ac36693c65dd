"""Detect a CSV file's separator and header from its first lines."""

import csv
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from itertools import compress, islice, pairwise

from queue_service.sdk.jobs.rows.table import TableError, normalize_name
from queue_service.sdk.jobs.rows.text import MAX_CHARACTERS, TextFile

MAX_TITLE_LINES = 100
NO_DELIMITER = "\udfff"
"""The separator for a one-column file: a lone surrogate, which decoded text never contains."""

_DELIMITERS = ",;\t|"
_DELIMITER_NAMES = {
    "tab": "\t",
    "\\t": "\t",
    "comma": ",",
    "semicolon": ";",
    "pipe": "|",
    "space": " ",
}
_DECLARATION = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*\s*', re.IGNORECASE)
_COMMENT = re.compile(r"#[^,;\t|\r\n]|// ")
_NUMBER = re.compile(r"[-+]?\d[\d.,:/-]*")
_PERIOD = re.compile(r"(19|20)\d\d(-\d\d){0,2}")
_NAME = re.compile(r"[^\W\d][\w.-]*( [\w-]+){0,2}")
_SAMPLE_ROWS = 20
_SAMPLE_CHARACTERS = 1 << 18


class _Shape(IntEnum):
    """What a cell looks like. The later ones are less likely in a header."""

    EMPTY = auto()
    PERIOD = auto()  # 2024, 2024-03
    IDENTIFIER = auto()  # review_text
    WORD = auto()  # Review
    PHRASE = auto()  # Review text
    TEXT = auto()
    NUMBER = auto()


@dataclass(frozen=True)
class CsvLayout:
    """One way to read a CSV file: a separator and a header line."""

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
    """Whether the first line names the separator, as in `sep=;`."""
    is_given: bool = False
    """Whether the user has named the separator."""
    is_doubtful: bool = False
    """Whether the header may really be a title or a row, and no wanted name confirms it."""

    @property
    def width(self) -> int:
        return sum(1 for name in self.header if name.strip())


def find_layout(text: TextFile, wanted: Collection[str], delimiter: str | None) -> CsvLayout | None:
    """Return the most likely layout, or None if the file is blank."""
    return layout_of_lines(list(_first_lines(text)), wanted, delimiter)


def layout_of_lines(
    lines: list[str], wanted: Collection[str], delimiter: str | None
) -> CsvLayout | None:
    """Return the most likely layout of a file that starts with these lines."""
    # This limit is process-wide, and defaults to 128 KiB.
    csv.field_size_limit(max(MAX_CHARACTERS, csv.field_size_limit()))
    is_given = bool(delimiter)
    if declared := lines and _DECLARATION.fullmatch(lines[0]):
        lines[0], delimiter = "\n", delimiter or declared[1]
    if not any(line.strip(f" \r\n{_DELIMITERS}") for line in lines):
        return None
    names = set(map(normalize_name, wanted))
    delimiters = _one_character(delimiter) if delimiter else _DELIMITERS
    layouts = [layout for one in delimiters for layout in _candidates(lines, one, names)]
    if not (layouts := _without_false_single_columns(layouts)):
        return None
    top = min(layout.start for layout in layouts)
    best = max((one for one in layouts if one.start == top or _is_likely(one)), key=_rank)
    # If the rows are shorter than their header, the first of them may have been taken for it.
    is_below_wider = any(one.start + 1 == best.start and one.width > best.width for one in layouts)
    is_doubtful = not best.matches and (is_below_wider or _may_be_no_header(best, lines))
    if len(best.header) == 1 and not delimiter:
        best = replace(best, delimiter=NO_DELIMITER)
    return replace(best, is_declared=bool(declared), is_given=is_given, is_doubtful=is_doubtful)


def is_comment(line: str) -> bool:
    return bool(_COMMENT.match(line))


def _one_character(delimiter: str) -> str:
    if (
        len(character := _DELIMITER_NAMES.get(delimiter.lower(), delimiter)) != 1
        or character in '"\r\n'
    ):
        raise TableError(f"{delimiter!r} can't be the delimiter. Give one character, or 'tab'.")
    return character


def _first_lines(text: TextFile) -> Iterator[str]:
    size = count = 0
    for line in text.lines():
        yield line
        size, count = size + len(line), count + bool(line.strip())
        if size > _SAMPLE_CHARACTERS or count > MAX_TITLE_LINES + _SAMPLE_ROWS:
            return


def _candidates(lines: list[str], delimiter: str, wanted: set[str]) -> Iterator[CsvLayout]:
    """Yield a layout for each line that could be the header, with only a title above it."""
    starts = (start for start, line in enumerate(lines) if line.strip(f" \r\n{_DELIMITERS}"))
    above: list[CsvLayout] = []
    for start in islice(starts, MAX_TITLE_LINES + 1):
        layout = _layout(lines, start, delimiter, wanted)
        if layout.width and not _is_in_a_table(layout, above):
            yield layout
        if not layout.is_comment:
            above.append(layout)


def _is_in_a_table(layout: CsvLayout, above: list[CsvLayout]) -> bool:
    """Whether an earlier line is a better header, making this a row or a repeated header."""
    if _names(layout) in map(_names, above):
        return True
    for one, below in pairwise(above):
        has_rows = one.width > 1 and len(one.header) == len(below.header)
        if has_rows and one.matches >= layout.matches > 0:
            return True
    if layout.matches > 1 or not above:
        return False
    if len(above) >= _SAMPLE_ROWS and not layout.matches:
        return True
    # Ignore lines above an empty row, such as `Exported,today`, which may look like anything.
    gaps = [n for n, (a, b) in enumerate(pairwise([*above, layout]), 1) if b.start > a.start + 1]
    table_start = max((n for n in gaps if n <= _SAMPLE_ROWS // 2), default=0)
    return any(_could_be_header_of(one, layout) for one in above[table_start:])


def _could_be_header_of(line: CsvLayout, row: CsvLayout) -> bool:
    if line.width < max(row.width, 2):
        return False
    is_alike = len(line.header) == len(row.header) and line.is_spaced == row.is_spaced
    return not row.fits or (is_alike and not _has_numbers(line))


def _names(layout: CsvLayout) -> set[str]:
    return {name.strip().lower() for name in layout.header}


def _has_numbers(layout: CsvLayout) -> bool:
    return any(_NUMBER.fullmatch(name.strip()) for name in layout.header)


def _layout(lines: list[str], start: int, delimiter: str, wanted: set[str]) -> CsvLayout:
    header = next(csv.reader(lines[start:], delimiter=delimiter))
    gaps = [name.startswith(" ") for name in header[1:] if name]
    is_spaced = bool(gaps) and all(gaps)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=is_spaced)
    header, *rows = islice(filter(None, reader), _SAMPLE_ROWS)
    alike = sum(len(row) == len(header) for row in rows)
    return CsvLayout(
        delimiter,
        start,
        header,
        matches=len(wanted.intersection(map(normalize_name, header))),
        fits=2 * alike > len(rows),
        is_spaced=is_spaced,
        is_comment=is_comment(lines[start]),
        newline="\r\n" if lines[start].endswith("\r\n") else "\n",
    )


def _without_false_single_columns(layouts: list[CsvLayout]) -> list[CsvLayout]:
    """Drop one-column layouts of lines that another separator splits into several columns."""
    split = {layout.start for layout in layouts if len(layout.header) > 1}
    return [one for one in layouts if len(one.header) > 1 or one.matches or one.start not in split]


def _is_likely(layout: CsvLayout) -> bool:
    """Whether the evidence for this header justifies skipping the lines above it."""
    has_numbers = _has_numbers(layout)
    if layout.matches:
        return layout.matches > 1 or not has_numbers or layout.width > 2
    return layout.fits and layout.width > 1 and not has_numbers and not layout.is_spaced


def _may_be_no_header(layout: CsvLayout, lines: list[str]) -> bool:
    """Whether the line looks like a title or a row, or the next one looks like a header."""
    header = layout.header
    _, *below = islice(csv.reader(lines[layout.start :], delimiter=layout.delimiter), _SAMPLE_ROWS)
    filled = [bool("".join(row).strip()) for row in below]
    if not (rows := list(compress(below, filled))):
        return False
    columns = [[_shape(cell) for cell in column] for column in zip(header, *rows, strict=False)]
    # Years and months name columns of numbers. Any other number is a value.
    if any(
        top is _Shape.NUMBER or (top is _Shape.PERIOD and _Shape.NUMBER not in rest)
        for top, *rest in columns
    ):
        return True
    upper, lower = (max(map(_shape, row)) for row in (header, rows[0]))
    if upper <= _Shape.IDENTIFIER < lower and layout.width > 1:
        return False
    # A blank line separates a title from its table. With one column, it may have two lines.
    top = filled[: 2 if layout.width == 1 and upper > _Shape.IDENTIFIER else 1]
    is_set_apart = not all(top) and any(map(all, pairwise(filled)))
    if is_set_apart or layout.is_comment or _is_title(layout, lines, rows[0]):
        return True
    # A header's cells have another shape than all those below them.
    is_unlike_rest = [bool(rest) and first not in rest for _, first, *rest in columns]
    if lower > (_Shape.PHRASE if upper > _Shape.IDENTIFIER else _Shape.WORD):
        return False
    if lower >= upper:
        return all(is_unlike_rest)
    return any(is_unlike_rest) or (layout.width == 1 and upper >= _Shape.PHRASE)


def _is_title(layout: CsvLayout, lines: list[str], next_row: list[str]) -> bool:
    """Whether the line has other separators or fewer names than the table below it."""
    if layout.width > 1:
        pairs = zip(layout.header[1:], next_row[1:], strict=False)
        is_spaced_alone = layout.is_spaced and not any(cell.startswith(" ") for cell in next_row)
        return is_spaced_alone or any(cell and not name for name, cell in pairs)
    body = lines[layout.start + 1 :]
    return any(
        all(any(row[1:]) for row in filter(None, csv.reader(body, delimiter=delimiter)))
        for delimiter in _DELIMITERS
    )


def _shape(cell: str) -> _Shape:
    if not (text := cell.strip()):
        return _Shape.EMPTY
    if _NUMBER.fullmatch(text):
        return _Shape.PERIOD if _PERIOD.fullmatch(text) else _Shape.NUMBER
    if not _NAME.fullmatch(text):
        return _Shape.TEXT
    return _Shape.PHRASE if " " in text else _Shape.IDENTIFIER if text.islower() else _Shape.WORD


def _rank(layout: CsvLayout) -> tuple[int, ...]:
    is_table = layout.fits and layout.width > 1
    return layout.matches, not layout.is_comment, is_table, -layout.start, layout.width
