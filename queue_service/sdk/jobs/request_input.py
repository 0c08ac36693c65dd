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
from queue_service.sdk.jobs.outcomes import RowOutcome
from queue_service.sdk.jobs.rows.table import format_from_suffix
from queue_service.sdk.jobs.rows.writing import atomic


class RequestInput:
    """A JSON lines file of requests. Its output has one result line for each."""

    unit = "line"
    count: int | None = None

    def __init__(self, job: Job) -> None:
        self._job = job
        self.notes: list[str] = []
        if format_from_suffix(Path(str(job.output))) in TABLE_FORMATS:
            raise JobError(
                f"{job.input} holds requests, whose results are JSON lines. "
                "End the output's name in .jsonl, or use --template to read it as a table."
            )

    def items(self) -> Iterator[Item]:
        for line, document in parsed_lines(self._job):
            if isinstance(document, RowFailure):
                yield Item(line, failure=document)
            else:
                yield make_item(line, document, self._job.overrides)

    @contextmanager
    def writing(self, shows_revision: bool) -> Iterator[Write]:
        with atomic(Path(str(self._job.output))) as file:

            def write(item: Item, outcome: RowOutcome) -> None:
                line = _output_line(item, outcome)
                if shows_revision:
                    line["revision"] = (outcome.result or {}).get("revision")
                file.write(as_line(strict_json.dumps(line)))

            yield write


def _output_line(item: Item, outcome: RowOutcome) -> dict[str, Any]:
    result = outcome.result or {}
    response, error = result.get("response"), None
    if failure := outcome.failure:
        error = {"code": failure.code, "message": failure.message, "line": item.line}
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
