"""Open a job's input, wherever it is and whatever it holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from queue_service.sdk.jobs import paths
from queue_service.sdk.jobs.job import Job, JobInput, holds_requests
from queue_service.sdk.jobs.request_input import RequestInput
from queue_service.sdk.jobs.rows.table import Table
from queue_service.sdk.jobs.rows.text import codec_named


@contextmanager
def open_input(job: Job) -> Iterator[JobInput]:
    """Check the job's input and output, and open the input."""
    # Templates take long to import, and a file of requests needs none.
    if isinstance(job.input, Table):
        from queue_service.sdk.jobs.table_input import TableInput

        yield TableInput(job)
        return
    paths.check_paths(job)
    with paths.rereadable(Path(job.input)) as path:
        job = replace(job, input=path, encoding=job.encoding and codec_named(job.encoding))
        if holds_requests(job):
            yield RequestInput(job)
        else:
            from queue_service.sdk.jobs.table_input import TableInput

            yield TableInput(job)
