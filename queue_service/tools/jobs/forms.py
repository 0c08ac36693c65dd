"""A job's file holds either requests or a table: which, and what the two forms share."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from queue_service.base import strict_json, text_files
from queue_service.protocol.envelope import FlatEnvelope
from queue_service.protocol.json_lines import UnreadableError, read_lines
from queue_service.protocol.limits import MAX_REQUEST_BYTES
from queue_service.tools.jobs.errors import Fault, JobError
from queue_service.tools.jobs.items import Item, Overrides
from queue_service.tools.jobs.outcomes import Outcome
from queue_service.tools.jobs.rows.table import format_named

Write = Callable[[Item, Outcome], None]
Loads = Callable[[bytes], Any]

_SAMPLE_LINES = 100
TABLE_FORMATS = ("csv", "tsv", "parquet")
"""Those that only a table can have."""


@dataclass(frozen=True, slots=True)
class Job:
    input: Path
    output: Path
    template: Path | None = None
    id_column: str | None = None
    limit: int | None = None
    delimiter: str | None = None
    encoding: str | None = None
    overrides: Overrides = field(default_factory=Overrides)
    mixes_revisions: bool = False


class Form(Protocol):
    notes: list[str]
    place: str
    """What an item's `line` counts."""
    count: int | None

    def items(self) -> Iterator[Item]: ...

    def writing(self, shows_revision: bool) -> AbstractContextManager[Write]:
        """Once the items have been read."""


def holds_requests(job: Job) -> bool:
    """Whether the file is JSON lines that are envelopes, and not a table's rows."""
    if job.template or job.id_column or format_named(job.input) in TABLE_FORMATS:
        return False
    objects = _first_objects(job)
    if any(isinstance(each.get("body"), dict) for each in objects):
        return True
    flat = [each for each in objects if "prompt" in each or "messages" in each]
    if not flat:
        return False
    if any("messages" in each for each in flat):
        return True
    is_plain = any(each.keys() <= FlatEnvelope.model_fields.keys() for each in flat)
    return is_plain and format_named(job.output) not in TABLE_FORMATS


def parsed_lines(job: Job, loads: Loads = strict_json.loads) -> Iterator[tuple[int, Any]]:
    """Each line's physical number, and its document or else a `Fault`."""
    with job.input.open("rb") as file:
        try:
            for number, line in read_lines(file, job.encoding):
                yield number, _parsed(line, loads)
        except UnreadableError as error:
            raise JobError(f"{job.input}, line {error.line}: {error}") from None


def _parsed(line: bytes | None, loads: Loads = strict_json.loads) -> Any:
    if line is None:
        limit = f"{MAX_REQUEST_BYTES >> 20} MiB"
        return Fault("request_too_large", f"The line is over the limit of {limit}.")
    try:
        line.decode()
        return loads(line)
    except UnicodeDecodeError:
        return Fault("invalid_json", f"The line is not UTF-8 text. {text_files.ENCODING_ADVICE}")
    except strict_json.NotJsonError as error:
        return Fault("invalid_json", str(error).replace("line 1, ", ""))


def _first_objects(job: Job) -> list[dict[str, Any]]:
    """Only their keys, and which values are objects. None of a JSON array, whose items are rows."""
    objects: list[dict[str, Any]] = []
    with job.input.open("rb") as file, suppress(UnreadableError):
        lines = read_lines(file, job.encoding)
        for index, (_, line) in enumerate(itertools.islice(lines, _SAMPLE_LINES)):
            if index == 0 and line and line.startswith(b"[") and job.input.suffix != ".jsonl":
                break
            if isinstance(document := _parsed(line), dict):
                objects.append({k: {} if isinstance(v, dict) else 0 for k, v in document.items()})
    return objects
