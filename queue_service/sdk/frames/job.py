"""Turn the arguments of `client.run(table, …)` into a job, and run its steps."""

import os
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from queue_service.base import wording
from queue_service.protocol import bodies
from queue_service.sdk import envelopes
from queue_service.sdk.calls import RetryingCaller
from queue_service.sdk.errors import AuthenticationError, WaitTimeoutError
from queue_service.sdk.frames.journals import default_journal
from queue_service.sdk.frames.reading import as_frame, as_table
from queue_service.sdk.frames.writing import FrameOutput
from queue_service.sdk.jobs.errors import JobError
from queue_service.sdk.jobs.estimates import estimate_job
from queue_service.sdk.jobs.items import SCHEDULING_FIELDS, Overrides, body_of
from queue_service.sdk.jobs.job import Job
from queue_service.sdk.jobs.progress import Progress, visible_progress
from queue_service.sdk.jobs.rows.table import normalize_name
from queue_service.sdk.jobs.runner import run_job, write_partial
from queue_service.sdk.jobs.steps import InterruptedJob, ServiceAccess
from queue_service.sdk.jobs.summary import Estimate, JobSummary
from queue_service.sdk.jobs.variables import WHOLE_ROW
from queue_service.sdk.output_types import OutputType
from queue_service.templates import Template, TemplateError


class FrameJob:
    """The blocking work behind `TableJob`. Each step ends soon after its `stop` event is set."""

    def __init__(
        self,
        service: RetryingCaller,
        table: Any,
        *,
        output: Any = None,
        id_column: str | None = None,
        journal: str | os.PathLike[str] | Literal[False] | None = None,
        mix_revisions: bool = False,
        progress: bool | None = None,
        **fields: Any,
    ) -> None:
        self._frame = as_frame(table)
        self._is_quiet = progress is False
        self._service = ServiceAccess(lambda: nullcontext(service.url), service.api_key)
        document, typed = _template_document(fields), OutputType.of(output)
        try:
            template = Template(document)
        except TemplateError as error:
            raise JobError(str(error)) from None
        # The schema stays out of the template, where a `{{` in a description would be filled in.
        asked = body_of(typed.added_to(document)) if typed else {}
        added = {key: value for key, value in asked.items() if value != body_of(document).get(key)}
        if journal is False:
            self._folder = tempfile.TemporaryDirectory()
            self.journal = Path(self._folder.name, "journal")
        elif journal is None:
            request = {k: v for k, v in document.items() if k not in SCHEDULING_FIELDS}
            self.journal = _default_journal([service.url, service.api_key, request, added])
        else:
            self.journal = Path(journal).expanduser().absolute()
        used = None if WHOLE_ROW in template.names else [*template.names, id_column or ""]
        rows = as_table(self._frame, used)
        if id_column and normalize_name(id_column) not in map(normalize_name, rows.columns):
            raise JobError(f"id_column: {wording.unknown('column', id_column, rows.columns)}")
        self._job = Job(
            rows,
            self._new_output(),
            template,
            id_column,
            overrides=Overrides(fields=added),
            mixes_revisions=mix_revisions,
            convert_answer=typed.as_cell if typed else None,
            shares_journal=journal is None,
            waits_for_journal=True,
        )

    def run(self, timeout: float | None, stop: threading.Event) -> tuple[Any, JobSummary]:
        output = self._new_output()
        with self._progress(timeout, stop) as progress:
            summary = run_job(replace(self._job, output=output), self._service, progress)
            progress.say(repr(summary))
            if summary.open_batches:
                progress.say(f"Earlier work {_how_to_cancel(summary.open_batches)}")
        if summary.failed and self._is_quiet:
            warnings.warn(f"Some rows have no answer: {summary!r}", stacklevel=4)
        return output.result, summary

    def partial(self, stop: threading.Event) -> tuple[Any, JobSummary]:
        output = self._new_output()
        with self._progress(None, stop) as progress:
            summary = write_partial(self._job, output, self._service, progress)
            progress.say("\n".join([summary.counts(), *summary.problems()]))
        return output.result, summary

    def estimate(self, stop: threading.Event) -> Estimate:
        with self._progress(None, stop) as progress:
            return estimate_job(self._job, self._service, progress)

    def _new_output(self) -> FrameOutput:
        return FrameOutput(self._frame, self.journal)

    @contextmanager
    def _progress(self, timeout: float | None, stop: threading.Event) -> Iterator[Progress]:
        began = time.monotonic()

        def check() -> None:
            if stop.is_set():
                raise KeyboardInterrupt
            if timeout is not None and time.monotonic() > began + timeout:
                raise WaitTimeoutError(
                    f"The job has not ended after {timeout} s. What was sent goes on in the "
                    "service, and nothing is lost: run it again to continue."
                )

        progress = Progress(check) if self._is_quiet else visible_progress(check)
        try:
            yield progress
        except AuthenticationError as error:
            if self._job.shares_journal and self._service.api_key:
                # The default journal is named after the key, so a new key would pay for every row.
                journal = f"journal={str(self.journal)!r}"
                error.add_advice(f"To keep this job's answers under a new key, pass {journal}.")
            raise
        except InterruptedJob as interruption:
            progress.say("Stopped. To continue, run it again.")
            if interruption.batch_ids:
                progress.say(f"The work that was sent {_how_to_cancel(interruption.batch_ids)}")
            raise KeyboardInterrupt from None


def _template_document(given: dict[str, Any]) -> dict[str, Any]:
    fields = envelopes.without_numpy({k: v for k, v in given.items() if v is not None})
    if "idempotency_key" in fields:
        raise TypeError("A table takes no idempotency_key: its journal keeps each answer.")
    if len(fields.keys() & {"prompt", "messages", "embed", "body"}) != 1:
        raise TypeError(
            'A table needs one of prompt="… {{ COLUMN }}", messages=[…], embed="{{ COLUMN }}" '
            "and body={…}."
        )
    if "embed" in fields:
        fields |= {"url": bodies.EMBEDDINGS, "body": {"input": fields.pop("embed")}}
    prompt = fields.pop("prompt", None)
    # Sorted, since a request is known by its bytes and the order of keywords must not matter.
    return envelopes.merged(prompt, dict(sorted(fields.items())))


def _default_journal(identity: Any) -> Path:
    try:
        return default_journal(identity)
    except OSError as error:
        raise JobError(
            f"Can't keep the job's journal in {error.filename}: {error.strerror}. Give `journal`."
        ) from None


def _how_to_cancel(batch_ids: list[str]) -> str:
    calls = (f"client.cancel_batch({each!r})" for each in batch_ids)
    return "\n  ".join(["goes on in the service. To cancel it:", *calls])
