"""What a table is, whatever its format."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from queue_service.base import wording
from queue_service.tools.jobs.rows.errors import TableError

Format = Literal["csv", "tsv", "json", "jsonl", "parquet", "lines"]
Kind = Literal["string", "integer", "number", "boolean", "json"]

MAX_COLUMNS = 16_384

_GAPS = re.compile(r"[\s_-]+")


class Row(NamedTuple):
    line: int
    """The physical line on which the row starts. In Parquet or a JSON array, its number from 1."""
    values: dict[str, Any]
    """By column. A row of JSON has only the keys that its object has."""
    saved: dict[str, Any] | None = None
    """The cells as the file has them, where `values` has a line feed for a cell's CR or CRLF."""


@dataclass(frozen=True)
class Style:
    """How a CSV file was saved, so that the output opens in the same program."""

    delimiter: str = ","
    newline: str = "\n"
    has_mark: bool = False
    """Whether the program needs a byte order mark to read UTF-8."""
    declares_delimiter: bool = False
    header: tuple[str, ...] = ()
    """The columns' names, with those that are blank or repeated left so."""


@dataclass(frozen=True)
class Table:
    """A file whose columns and number of rows are known."""

    path: Path
    format: Format
    columns: list[str]
    count: int
    rows: Callable[[], Iterator[Row]]
    """Each call reads the file again."""
    notes: list[str] = field(default_factory=list)
    """Sentences on what was assumed or skipped."""
    style: Style = Style()

    def find(self, name: str) -> str | None:
        """The column that a name means: itself, or the one that differs only in case and gaps."""
        if name in self.columns:
            return name
        found = [column for column in self.columns if folded(column) == folded(name)]
        if len(found) > 1:
            raise TableError(
                f"{self.path}: {wording.quoted(name)} could mean the column "
                f"{' or '.join(map(wording.quoted, found))}. Spell it as the file does."
            )
        return found[0] if found else None


def folded(name: str) -> str:
    return _GAPS.sub("_", unicodedata.normalize("NFKC", name).strip().casefold())


def free_name(name: str, taken: set[str]) -> str:
    """The name, with a number if need be, added to the folded names that are taken."""
    free, number = name, 1
    while folded(free) in taken:
        free = f"{name}_{(number := number + 1)}"
    taken.add(folded(free))
    return free


def format_named(path: Path) -> Format | None:
    """The format that a file's suffix promises."""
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
    "txt": "lines",
}
