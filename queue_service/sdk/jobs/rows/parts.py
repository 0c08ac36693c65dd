"""Read several files as one table."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from queue_service.base import wording
from queue_service.sdk.jobs.rows.numbering import Numbering
from queue_service.sdk.jobs.rows.table import MAX_COLUMNS, Row, Table, TableError

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_FAMILIES = {"json": "JSON", "jsonl": "JSON", "parquet": "Parquet", "csv": "CSV", "tsv": "TSV"}


class Part(NamedTuple):
    """One of the files, with its name within their folder."""

    name: str
    table: Table

    @property
    def partitions(self) -> dict[str, str | None]:
        """The columns that only its folders give, as `lang=de/` does."""
        pairs = (folder.partition("=") for folder in self.name.split("/")[:-1])
        return {
            unquote(key): None if value == _HIVE_NULL else unquote(value)
            for key, sign, value in pairs
            if key and sign and unquote(key) not in self.table.columns
        }


def joined(path: Path, parts: list[Part]) -> Table:
    """Join the files' rows in order. The columns are those of all files."""
    first = parts[0]
    for part in parts[1:]:
        _check_alike(path, first, part)
    columns = list(
        dict.fromkeys(name for part in parts for name in (*part.table.columns, *part.partitions))
    )
    if len(columns) > MAX_COLUMNS:
        raise TableError(f"{path} has more than the limit of {MAX_COLUMNS:,} columns.")
    notes = [f"{part.name}: {note}" for part in parts for note in part.table.notes]
    if len(notes) > 6:
        notes[5:] = [f"There are {len(notes) - 5:,} more such notes."]
    numbering = Numbering()

    def rows() -> Iterator[Row]:
        for line, row in numbering.chain((part.name, _rows_of(part)) for part in parts):
            yield Row(line, row.values, row.saved)

    table = replace(
        first.table,
        path=path,
        columns=columns,
        count=sum(part.table.count for part in parts),
        rows=rows,
        notes=notes,
        style=replace(first.table.style, header=()),
        numbering=numbering,
    )
    if table.format != "parquet":
        return table
    from queue_service.sdk.jobs.rows.parquet_parts import with_one_schema

    return with_one_schema(table, [(part.name, part.table, part.partitions) for part in parts])


def _rows_of(part: Part) -> Iterator[tuple[int, Row]]:
    partitions = part.partitions
    for row in part.table.rows():
        row.values.update(partitions)
        if row.saved:
            row.saved.update(partitions)
        yield row.line, row


def _check_alike(path: Path, first: Part, part: Part) -> None:
    family, other = (_FAMILIES.get(each.table.format) for each in (first, part))
    if not family or not other:
        name = part.name if family else first.name
        raise TableError(
            f"{path}: Only Parquet, JSON and CSV files can be read together, and {name} is none "
            "of these. Run the files one by one."
        )
    if family != other:
        raise TableError(
            f"{path}: {first.name} is {family}, and {part.name} is {other}. "
            "Choose the files with a glob, such as 'FOLDER/*.parquet'."
        )
    # Other formats leave out what is null, but a CSV file with other columns is another table.
    if family in ("CSV", "TSV") and (odd := {*first.table.columns} ^ {*part.table.columns}):
        raise TableError(
            f"{path}: Only one of {first.name} and {part.name} has the column "
            f"{wording.quoted(min(odd))}. Give them the same columns, or run them one by one."
        )
