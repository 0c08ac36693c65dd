"""Input whose lines are requests, in the format of OpenAI's batches and `vllm run-batch`."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from queue_service.base import strict_json
from queue_service.protocol import failures
from queue_service.protocol.json_lines import as_line
from queue_service.sdk.jobs.errors import JobError, RowFailure
from queue_service.sdk.jobs.items import Item, make_item
from queue_service.sdk.jobs.job import TABLE_FORMATS, Job, Write, parsed_lines
from queue_service.sdk.jobs.locations.input_files import InputFiles
from queue_service.sdk.jobs.outcomes import RowOutcome
from queue_service.sdk.jobs.outputs import output_at
from queue_service.sdk.jobs.rows.numbering import Numbering
from queue_service.sdk.jobs.rows.table import format_from_suffix


class RequestInput:
    """A JSON lines file of requests. Its output has one result line for each."""

    unit = "line"
    count: int | None = None

    def __init__(self, job: Job, files: InputFiles) -> None:
        self._job, self._files, self._output = job, files, output_at(job.output)
        self._numbering = Numbering()
        self.notes: list[str] = []
        if self._output.format in TABLE_FORMATS:
            raise JobError(
                f"{job.input} holds requests, whose results are JSON lines. "
                "End the output's name in .jsonl, or use --template to read it as a table."
            )

    def items(self) -> Iterator[Item]:
        for line, document in self._lines():
            if isinstance(document, RowFailure):
                yield Item(line, failure=document)
            else:
                yield make_item(line, document, self._job.overrides)

    def place(self, line: int) -> str:
        return self._numbering.place(self.unit, line)

    @contextmanager
    def writing(self, shows_revision: bool) -> Iterator[Write]:
        with self._output.open_lines() as write_line:

            def write(item: Item, outcome: RowOutcome) -> None:
                line = _output_line(item, outcome, self._numbering)
                if shows_revision:
                    line["revision"] = (outcome.result or {}).get("revision")
                write_line(as_line(strict_json.dumps(line)))

            yield write

    def _lines(self) -> Iterator[tuple[int, Any]]:
        if not self._files.glob:
            return parsed_lines(self._files.first, self._job.encoding)
        for name in self._files.names:
            if format_from_suffix(Path(name)) in TABLE_FORMATS:
                raise JobError(
                    f"{self._job.input} has both requests and a table, {name}. "
                    "Choose the files with a glob, such as 'FOLDER/*.jsonl'."
                )
        files = ((name, parsed_lines(path, self._job.encoding)) for name, path in self._files)
        return self._numbering.chain(files)


def _output_line(item: Item, outcome: RowOutcome, numbering: Numbering) -> dict[str, Any]:
    result = outcome.result or {}
    response, error = result.get("response"), None
    if failure := outcome.failure:
        file, line = numbering.locate(item.line)
        error = {"code": failure.code, "message": failure.message, "line": line}
        error |= {"file": file} if file else {}
        if response is None and not outcome.result:
            response = {
                "status_code": failures.http_status(failure.code),
                "request_id": "",
                "body": failures.error_body(*failure),
            }
    line_id = result.get("id") or _unsent_id(item)
    return {"id": line_id, "custom_id": item.custom_id, "response": response, "error": error}


def _unsent_id(item: Item) -> str:
    return f"batch_req_{hashlib.sha256(b'%d' % item.line + item.fingerprint).hexdigest()[:32]}"
