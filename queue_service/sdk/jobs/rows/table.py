"""The types and errors that every table format shares."""

import re
import unicodedata
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

from queue_service.base import wording
from queue_service.sdk.jobs.rows.numbering import Numbering

Format = Literal["csv", "tsv", "json", "jsonl", "parquet", "xlsx", "lines", "frame"]
"""A `frame` is a table in memory, whose cells are Python values as in Parquet."""
NumberFormat = str | int
"""A workbook's format code, or the number of a built-in one, which follows the user's locale."""

TYPED_FORMATS = ("parquet", "xlsx", "frame")
"""The formats whose cells may have types that JSON lacks, such as dates."""

MAX_COLUMNS = 16_384

_ADDED = re.compile(r"answer(_\d+)? status(_\d+)? error(_\d+)?")
_GAPS = re.compile(r"[\s_-]+")


class TableError(Exception):
    """A table can't be read or written. The message names the file, the cause and the fix."""


class EncodingError(TableError):
    """A file's bytes are not valid in the encoding that it is read in."""


class EmptyError(TableError):
    """A file has no columns and no rows."""


class Row(NamedTuple):
    """One row of a table."""

    line: int
    """The physical line on which the row starts. In other formats, its number from 1.

    In a table of several files, the numbers go on from one file to the next.
    """
    values: dict[str, Any]
    """The cells, by column. A JSON row has only its own object's keys."""
    saved: dict[str, Any] | None = None
    """The original cells, set only if `values` had CR or CRLF replaced by a line feed."""


@dataclass(frozen=True)
class CsvStyle:
    """How a CSV file was saved, so that the output opens in the same program."""

    delimiter: str = ","
    newline: str = "\n"
    has_bom: bool = False
    """Whether the program needs a byte order mark to read UTF-8."""
    declares_delimiter: bool = False
    header: tuple[str, ...] = ()
    """The original column names, including blank and repeated ones."""


@dataclass(frozen=True)
class SheetStyle:
    """What a workbook's output keeps of the sheet that was read."""

    name: str = ""
    number_formats: Mapping[str, NumberFormat] = field(default_factory=dict)
    """The format of each column whose numbers and dates all have the same one."""


@dataclass(frozen=True)
class ArrowData:
    """A table's rows as Arrow batches, from which Parquet output copies them unchanged."""

    schema: Any
    batches: Callable[[], Generator[Any]]


@dataclass(frozen=True)
class Table:
    """A file, or several, whose columns and number of rows are known."""

    path: Path
    format: Format
    columns: list[str]
    count: int
    rows: Callable[[], Iterator[Row]]
    """Each call reads the file again."""
    notes: list[str] = field(default_factory=list)
    """Messages for the user about what was assumed or skipped."""
    style: CsvStyle = CsvStyle()
    sheet: SheetStyle = field(default_factory=SheetStyle)
    arrow: ArrowData | None = None
    numbering: Numbering = field(default_factory=Numbering)

    def __str__(self) -> str:
        return str(self.path)

    def find(self, name: str) -> str | None:
        """Find a column by its exact name, or else ignoring case and word separators."""
        if name in self.columns:
            return name
        found = [
            column for column in self.columns if normalize_name(column) == normalize_name(name)
        ]
        if len(found) > 1:
            raise TableError(
                f"{self.path}: {wording.quoted(name)} could mean the column "
                f"{' or '.join(map(wording.quoted, found))}. Spell it as the file does."
            )
        return found[0] if found else None


def normalize_name(name: str) -> str:
    """Normalize a column name's case, and its spaces, hyphens and underscores."""
    return _GAPS.sub("_", unicodedata.normalize("NFKC", name).strip().casefold())


def unique_name(name: str, taken: set[str]) -> str:
    """Return the name, numbered if it is taken, and add its normalized form to `taken`."""
    free, number = name, 1
    while normalize_name(free) in taken:
        free = f"{name}_{(number := number + 1)}"
    taken.add(normalize_name(free))
    return free


def earlier_answers(columns: list[str]) -> dict[str, str]:
    """The answer columns that earlier jobs added, each with its status column."""
    return {
        answer: status
        for answer, status, error in zip(columns, columns[1:], columns[2:], strict=False)
        if _ADDED.fullmatch(f"{answer} {status} {error}")
    }


def format_from_suffix(path: Path) -> Format | None:
    """The format that a file's suffix names, ignoring .gz."""
    return _SUFFIXES.get(Path(path.name.lower().removesuffix(".gz")).suffix[1:])


_SUFFIXES: dict[str, Format] = {
    "csv": "csv",
    "tsv": "tsv",
    "tab": "tsv",
    "json": "json",
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "parquet": "parquet",
    "pq": "parquet",
    "xlsx": "xlsx",
    "txt": "lines",
}


def require_pyarrow(path: object) -> None:
    require(f"{path} is Parquet", "parquet", "pyarrow")


def require_excel(path: object) -> None:
    require(f"{path} is a workbook", "excel", "openpyxl", "xlsxwriter")


def require(subject: str, extra: str, *packages: str) -> None:
    """Raise unless the packages of an extra are installed."""
    if missing := [name for name in packages if find_spec(name) is None]:
        raise TableError(
            f"{subject}, which needs {' and '.join(missing)}. Install the extra `{extra}`, "
            f"or run: pip install {' '.join(missing)}"
        )
