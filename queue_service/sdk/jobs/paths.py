"""Check that a job's output is none of the files that it reads."""

import itertools
import os
from pathlib import Path

from queue_service.sdk.jobs.errors import JobError
from queue_service.sdk.jobs.job import Job
from queue_service.sdk.jobs.locations.folder_output import FolderOutput
from queue_service.sdk.jobs.locations.folders import is_url
from queue_service.sdk.jobs.locations.globs import Glob
from queue_service.sdk.jobs.outputs import Output


def check_template(job: Job) -> None:
    if isinstance(job.template, Path) and "{{" in str(job.template) and not job.template.exists():
        raise JobError('--template names a YAML file. Save one with  prompt: "… {{ COLUMN }}"')


def check_apart(job: Job, glob: Glob | None, output: Output) -> None:
    """`glob` is what chose the input's files, if it names more than a file."""
    read = {"input": job.input, "template": job.template}
    written = {"output": str(output), "output's journal": output.journal}
    for (name, one), (other_name, other) in itertools.product(read.items(), written.items()):
        if isinstance(one, str | Path) and _are_same(str(one), str(other)):
            raise JobError(f"{one} is both the {name} and the {other_name}. Choose another -o.")
    if isinstance(output, FolderOutput):
        if _within(str(job.input), output.location):
            raise JobError(f"{job.input} is within the output {output}. Choose another -o.")
        files = [f"{output}{name}" for name in output.first_parts()]
    else:
        files = [str(output)]
    if glob and any((name := _within(file, glob.folder)) and glob.matches(name) for file in files):
        raise JobError(
            f"{output} would be part of the input {job.input} in the next run. Choose another -o."
        )


def _are_same(one: str, other: str) -> bool:
    if is_url(one) or is_url(other):
        return one.rstrip("/") == other.rstrip("/")
    return Path(one).exists() and Path(other).exists() and Path(one).samefile(other)


def _within(location: str, folder: str) -> str:
    """The location's path within the folder. Empty if it is elsewhere."""
    if location == "-":
        return ""
    inner, outer = (each if is_url(each) else os.path.realpath(each) for each in (location, folder))
    outer = f"{outer.rstrip('/')}/"
    return inner.removeprefix(outer) if inner.startswith(outer) else ""
