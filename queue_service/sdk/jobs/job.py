"""A job's options, and its two kinds of input: a file of requests or a table."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from queue_service.base import strict_json, text_files
from queue_service.protocol.envelope import FlatEnvelope
from queue_service.protocol.json_lines import UnreadableError, read_lines
from queue_service.protocol.limits import MAX_REQUEST_BYTES
from queue_service.sdk.jobs.errors import JobError, RowFailure
from queue_service.sdk.jobs.items import Item, Overrides
from queue_service.sdk.jobs.outcomes import RowOutcome
from queue_service.sdk.jobs.outputs import Output, output_at
from queue_service.sdk.jobs.rows.table import Table, format_from_suffix

if TYPE_CHECKING:
    from queue_service.templates import Template

Write = Callable[[Item, RowOutcome], None]
Loads = Callable[[bytes], Any]

_SAMPLE_LINES = 100
TABLE_FORMATS = ("csv", "tsv", "parquet", "xlsx")
"""The formats that can only hold a table."""


@dataclass(frozen=True, slots=True)
class Job:
    """The options of one `run FILE -o OUT`."""

    input: str | Path | Table
    """A file, a folder, a glob or a URL, as the user wrote it, or a table in memory."""
    output: str | Path | Output
    template: "Path | Template | None" = None
    id_column: str | None = None
    limit: int | None = None
    delimiter: str | None = None
    encoding: str | None = None
    overrides: Overrides = field(default_factory=Overrides)
    mixes_revisions: bool = False
    sheet: str | None = None
    """A workbook's sheet, by its name or its number from 1."""
    convert_answer: Callable[[Any], Any] | None = None
    """Returns the value to write for a JSON answer, or raises `BadAnswerError` to fail its row."""
    shares_journal: bool = False
    """Other tables use the same journal, so rows that this one lacks are not cancelled."""
    waits_for_journal: bool = False
    """If another run holds the journal, wait for it and don't fail."""


class JobInput(Protocol):
    """A job's input file, which also decides the form of the output."""

    notes: list[str]
    unit: str
    """What an item's `line` counts: "line" or "row"."""
    count: int | None

    def items(self) -> Iterator[Item]: ...

    def place(self, line: int) -> str:
        """Say where an item is, as in "line 7" or "row 7 of part-3.parquet"."""

    def writing(self, shows_revision: bool) -> AbstractContextManager[Write]:
        """Open the output. Call this after the items have been read."""


def holds_requests(job: Job, path: Path) -> bool:
    """Whether the job's first file is JSON lines of requests, as opposed to a table."""
    if job.template or job.id_column or job.sheet or format_from_suffix(path) in TABLE_FORMATS:
        return False
    objects = _first_objects(path, job.encoding)
    if any(isinstance(each.get("body"), dict) for each in objects):
        return True
    flat = [each for each in objects if "prompt" in each or "messages" in each]
    if not flat:
        return False
    if any("messages" in each for each in flat):
        return True
    is_plain = any(each.keys() <= FlatEnvelope.model_fields.keys() for each in flat)
    return is_plain and output_at(job.output).format not in TABLE_FORMATS


def parsed_lines(
    path: Path, encoding: str | None, loads: Loads = strict_json.loads
) -> Iterator[tuple[int, Any]]:
    """Yield each line's physical number, and its document or a `RowFailure`."""
    with path.open("rb") as file:
        try:
            for number, line in read_lines(file, encoding):
                yield number, _parsed(line, loads)
        except UnreadableError as error:
            raise JobError(f"{path}, line {error.line}: {error}") from None


def _parsed(line: bytes | None, loads: Loads = strict_json.loads) -> Any:
    if line is None:
        limit = f"{MAX_REQUEST_BYTES >> 20} MiB"
        return RowFailure("request_too_large", f"The line is over the limit of {limit}.")
    try:
        line.decode()
        return loads(line)
    except UnicodeDecodeError:
        return RowFailure(
            "invalid_json", f"The line is not UTF-8 text. {text_files.ENCODING_ADVICE}"
        )
    except strict_json.NotJsonError as error:
        return RowFailure("invalid_json", str(error).replace("line 1, ", ""))


def _first_objects(path: Path, encoding: str | None) -> list[dict[str, Any]]:
    """Sample the first objects, keeping only their keys and which values are objects.

    A JSON array gives none, because its items are always a table's rows.
    """
    objects: list[dict[str, Any]] = []
    with path.open("rb") as file, suppress(UnreadableError):
        lines = read_lines(file, encoding)
        for index, (_, line) in enumerate(itertools.islice(lines, _SAMPLE_LINES)):
            if index == 0 and line and line.startswith(b"[") and path.suffix != ".jsonl":
                break
            if isinstance(document := _parsed(line), dict):
                objects.append({k: {} if isinstance(v, dict) else 0 for k, v in document.items()})
    return objects
