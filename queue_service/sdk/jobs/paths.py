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
from queue_service.sdk.jobs.journal import journal_path


def check_paths(job: Job) -> None:
    if str(job.input).startswith(("http:/", "https:/")):
        raise JobError("The input must be a file. Download it, or pipe it in and give - as FILE.")
    if job.template and "{{" in str(job.template) and not job.template.exists():
        raise JobError('--template names a YAML file. Save one with  prompt: "… {{ COLUMN }}"')
    if str(job.input) != "-" and job.input.is_dir():
        raise JobError(f"{job.input} is a folder. Give one of its files.")
    if str(job.input) != "-" and not job.input.exists():
        raise JobError(f"There is no file {job.input}. With -o, the argument names a file.")
    if str(job.output) == "-" or (job.output.exists() and not job.output.is_file()):
        raise JobError(f"-o must name a file, such as out.csv, and '{job.output}' is not one.")
    if not job.output.resolve().parent.is_dir():
        raise JobError(f"Can't write {job.output}: there is no folder {job.output.parent}.")
    read = {"input": job.input, "template": job.template}
    written = {"output": job.output, "output's journal": journal_path(job.output)}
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


def stamp(path: Path) -> str | None:
    """A value that changes when the file does. None if the file is missing or empty."""
    status = path.stat() if path.exists() else None
    return f"{status.st_size} {status.st_mtime_ns}" if status and status.st_size else None


def back_up(path: Path) -> Path:
    """Copy the file to the first unused name of NAME.old, NAME.old2 and so on."""
    path = path.resolve() if path.is_symlink() else path
    names = (f"{path.name}.old{number if number > 1 else ''}" for number in itertools.count(1))
    copy = next(other for other in map(path.with_name, names) if not other.exists())
    shutil.copy2(path, copy)
    return copy
