"""A table of JSON lines of which some are no rows. Each of those fails alone."""

from collections.abc import Iterator
from typing import Any

from queue_service.jobs.errors import Fault
from queue_service.jobs.forms import Job, parsed_lines
from queue_service.rows.table import MAX_COLUMNS, Row, Table
from queue_service.strict_json import MAX_DEPTH, find_flaw

_NO_OBJECT = Fault("invalid_json", "A row must be a JSON object.")


class Broken(dict[str, Any]):
    """The values of a line that has none."""

    fault: Fault


def open_despite_faults(job: Job) -> Table | None:
    """None unless at least half of the lines are rows: the fault is then the whole file's."""

    def rows() -> Iterator[Row]:
        return (Row(line, _values(document)) for line, document in parsed_lines(job))

    columns: dict[str, Any] = {}
    count = broken = 0
    for row in rows():
        count, broken = count + 1, broken + isinstance(row.values, Broken)
        columns |= dict.fromkeys(row.values)
        if len(columns) > MAX_COLUMNS:
            return None
    is_table = 0 < broken <= count / 2
    return Table(job.input, "jsonl", list(columns), count, rows) if is_table else None


def _values(document: Any) -> dict[str, Any]:
    broken = Broken()
    if not isinstance(document, dict):
        broken.fault = document if isinstance(document, Fault) else _NO_OBJECT
    elif (flaw := find_flaw(document)) and flaw.endswith(f"{MAX_DEPTH} levels."):
        broken.fault = Fault("invalid_json", flaw)
    else:
        return document
    return broken
