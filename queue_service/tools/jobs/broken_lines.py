"""A table of JSON lines of which some are no rows. Each of those fails alone."""

import json
from collections.abc import Iterator
from typing import Any

from queue_service.base import strict_json
from queue_service.tools.jobs.errors import Fault
from queue_service.tools.jobs.forms import Job, parsed_lines
from queue_service.tools.jobs.rows.json_stream import RepeatedKeyError, without_repeats
from queue_service.tools.jobs.rows.reading import while_unchanged
from queue_service.tools.jobs.rows.table import MAX_COLUMNS, Row, Table, format_named

_NO_OBJECT = Fault("invalid_json", "A row must be a JSON object.")
_TOO_DEEP = f"{strict_json.MAX_DEPTH} levels."


class Broken(dict[str, Any]):
    """Stands in for the values of a line that is no row."""

    fault: Fault


def open_despite_faults(job: Job) -> Table | None:
    """None unless at least half of the lines are rows: the fault is then the whole file's."""
    if (named := format_named(job.input)) not in ("jsonl", "json", None):
        return None
    guard = while_unchanged(job.input)

    def rows() -> Iterator[Row]:
        return (Row(line, _values(document)) for line, document in parsed_lines(job, _loads))

    columns: dict[str, Any] = {}
    count = broken = 0
    for row in rows():
        count, broken = count + 1, broken + isinstance(row.values, Broken)
        columns |= dict.fromkeys(row.values)
        # Under another name, only a first line that is a row shows that the file is JSON lines.
        if len(columns) > MAX_COLUMNS or (count == broken and named != "jsonl"):
            return None
    is_table = 0 < broken <= count / 2
    return guard(Table(job.input, "jsonl", list(columns), count, rows)) if is_table else None


def _loads(line: bytes) -> Any:
    document = strict_json.loads(line)
    try:
        json.loads(line, object_pairs_hook=without_repeats)
    except RepeatedKeyError as error:
        return Fault("invalid_json", str(error))
    except RecursionError:
        pass  # `_values` names the depth.
    return document


def _values(document: Any) -> dict[str, Any]:
    broken = Broken()
    if not isinstance(document, dict):
        broken.fault = document if isinstance(document, Fault) else _NO_OBJECT
    elif (flaw := strict_json.find_flaw(document)) and flaw.endswith(_TOO_DEEP):
        broken.fault = Fault("invalid_json", flaw)
    else:
        return document
    return broken
