"""Open a job's input, wherever it is and whatever it holds."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from queue_service.sdk.jobs import paths
from queue_service.sdk.jobs.errors import JobError
from queue_service.sdk.jobs.job import Job, JobInput, holds_requests
from queue_service.sdk.jobs.locations.folders import is_url, split_name
from queue_service.sdk.jobs.locations.input_files import InputFiles, find_files
from queue_service.sdk.jobs.outputs import output_at
from queue_service.sdk.jobs.request_input import RequestInput
from queue_service.sdk.jobs.rows.table import Table, TableError
from queue_service.sdk.jobs.rows.text import codec_named


@contextmanager
def open_input(job: Job, say: Callable[[str], None] = lambda _: None) -> Iterator[JobInput]:
    """Check the job's input and output, and open the input. `say` is told of a download."""
    output = output_at(job.output)
    job = replace(job, output=output, encoding=job.encoding and codec_named(job.encoding))
    paths.check_template(job)
    if isinstance(job.input, Table):
        output.check_place()
        yield _table_input(job, None)
        return
    # A glob is in quotes, so the shell has not done this.
    job = replace(job, input=os.path.expanduser(job.input))  # noqa: PTH111
    with tempfile.TemporaryDirectory() as temp:
        files = find_files(str(job.input), Path(temp), say)
        paths.check_apart(job, files.glob, output)
        output.check_place()
        try:
            is_requests = holds_requests(job, files.first)
            yield RequestInput(job, files) if is_requests else _table_input(job, files)
        except (JobError, TableError) as error:
            if not is_url(url := str(job.input)) or temp not in str(error):
                raise
            # Name the file as the user knows it, and not by its copy.
            folder = files.glob.folder if files.glob else split_name(url)[0]
            raise JobError(str(error).replace(temp, folder.rstrip("/"))) from None


def _table_input(job: Job, files: InputFiles | None) -> JobInput:
    # Templates take long to import, and a file of requests needs none.
    from queue_service.sdk.jobs.table_input import TableInput

    return TableInput(job, files)
