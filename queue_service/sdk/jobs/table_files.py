"""Open the table that a job's files hold together."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from queue_service.base import strict_json
from queue_service.sdk.jobs.errors import JobError, RowFailure
from queue_service.sdk.jobs.job import Job, parsed_lines
from queue_service.sdk.jobs.locations.input_files import InputFiles
from queue_service.sdk.jobs.rows.json_reading import DuplicateKeyError, reject_duplicate_keys
from queue_service.sdk.jobs.rows.parts import Part, joined
from queue_service.sdk.jobs.rows.reading import open_table, while_unchanged
from queue_service.sdk.jobs.rows.table import (
    MAX_COLUMNS,
    EmptyError,
    EncodingError,
    Row,
    Table,
    TableError,
    format_from_suffix,
)

_NO_OBJECT = RowFailure("invalid_json", "A row must be a JSON object.")
_TOO_DEEP = f"{strict_json.MAX_DEPTH} levels."


def read_table(job: Job, files: InputFiles, wanted: list[str]) -> Table:
    """Check each file, and join them. Files beyond the job's limit are not read."""
    if not files.glob:
        return _open_file(job, files.first, wanted)
    parts, empty, count = [], list(files.empty), 0
    for name, path in files:
        try:
            parts.append(Part(name, _open_file(job, path, wanted)))
        except EmptyError:
            # Spark writes an empty file for a task that has no rows.
            empty.append(name)
            continue
        if job.limit and (count := count + parts[-1].table.count) >= job.limit:
            break
    if not parts:
        raise JobError(f"{job.input} has no rows.")
    table = joined(files.root, parts)
    if empty:
        table.notes.append(f"Skipped empty files: {len(empty):,}, such as {empty[0]}.")
    return table


def _open_file(job: Job, path: Path, wanted: list[str]) -> Table:
    try:
        return open_table(
            path, wanted=wanted, delimiter=job.delimiter, encoding=job.encoding, sheet=job.sheet
        )
    except EncodingError:
        raise
    except TableError:
        if job.sheet is None and (table := _open_with_invalid_lines(path, job.encoding)):
            return table
        raise


class InvalidLine(dict[str, Any]):
    """A placeholder for the values of a JSON line that is not a valid row."""

    failure: RowFailure


def _open_with_invalid_lines(path: Path, encoding: str | None) -> Table | None:
    """Open a JSON lines table in which each invalid line fails alone.

    Returns None if over half of the lines are invalid, since the whole file is then at fault.
    """
    if (named := format_from_suffix(path)) not in ("jsonl", "json", None):
        return None
    guard = while_unchanged(path)

    def rows() -> Iterator[Row]:
        return (
            Row(line, _row_values(document))
            for line, document in parsed_lines(path, encoding, _load_line)
        )

    columns: dict[str, Any] = {}
    count = broken = 0
    for row in rows():
        count, broken = count + 1, broken + isinstance(row.values, InvalidLine)
        columns |= dict.fromkeys(row.values)
        # With another suffix, the file counts as JSON lines only if its first line is a row.
        if len(columns) > MAX_COLUMNS or (count == broken and named != "jsonl"):
            return None
    is_table = 0 < broken <= count / 2
    return guard(Table(path, "jsonl", list(columns), count, rows)) if is_table else None


def _load_line(line: bytes) -> Any:
    document = strict_json.loads(line)
    try:
        json.loads(line, object_pairs_hook=reject_duplicate_keys)
    except DuplicateKeyError as error:
        return RowFailure("invalid_json", str(error))
    except RecursionError:
        pass  # `_row_values` reports the depth.
    return document


def _row_values(document: Any) -> dict[str, Any]:
    broken = InvalidLine()
    if not isinstance(document, dict):
        broken.failure = document if isinstance(document, RowFailure) else _NO_OBJECT
    elif (problem := strict_json.find_problem(document)) and problem.endswith(_TOO_DEEP):
        broken.failure = RowFailure("invalid_json", problem)
    else:
        return document
    return broken
