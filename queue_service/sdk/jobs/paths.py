"""Check a job's paths, and protect files that the job didn't write."""

import itertools
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from queue_service.sdk.jobs.errors import JobError
from queue_service.sdk.jobs.job import Job
from queue_service.sdk.jobs.outputs import output_at


def check_paths(job: Job) -> None:
    output = Path(str(job.output))
    template = job.template if isinstance(job.template, Path) else None
    if str(job.path).startswith(("http:/", "https:/")):
        raise JobError("The input must be a file. Download it, or pipe it in and give - as FILE.")
    if template and "{{" in str(template) and not template.exists():
        raise JobError('--template names a YAML file. Save one with  prompt: "… {{ COLUMN }}"')
    if str(job.path) != "-" and job.path.is_dir():
        raise JobError(f"{job.path} is a folder. Give one of its files.")
    if str(job.path) != "-" and not job.path.exists():
        raise JobError(f"There is no file {job.path}. With -o, the argument names a file.")
    if str(output) == "-" or (output.exists() and not output.is_file()):
        raise JobError(f"-o must name a file, such as out.csv, and '{output}' is not one.")
    if not output.resolve().parent.is_dir():
        raise JobError(f"Can't write {output}: there is no folder {output.parent}.")
    read = {"input": job.path, "template": template}
    written = {"output": output, "output's journal": output_at(job.output).journal}
    for (name, path), (other_name, other) in itertools.product(read.items(), written.items()):
        if path and path.exists() and other.exists() and path.samefile(other):
            raise JobError(f"{path} is both the {name} and the {other_name}. Choose another -o.")


@contextmanager
def rereadable(path: Path) -> Iterator[Path]:
    """Yield a path that can be read repeatedly. A pipe is first copied to a temporary file."""
    if str(path) != "-" and path.is_file():
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "input" if str(path) == "-" else path.name)
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as pipe:  # noqa: SIM117
            with copy.open("wb") as file:
                shutil.copyfileobj(pipe, file)
        yield copy
