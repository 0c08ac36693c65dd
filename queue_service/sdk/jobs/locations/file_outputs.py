"""An output that is a single file, on this machine or in a bucket."""

import posixpath
import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path

from queue_service.sdk.jobs.errors import JobError
from queue_service.sdk.jobs.locations.folders import BucketFolder, split_name
from queue_service.sdk.jobs.locations.output import (
    Output,
    WriteLine,
    journal_for,
    old_names,
    partial_name,
    try_to_write,
)
from queue_service.sdk.jobs.rows import writing
from queue_service.sdk.jobs.rows.kinds import Kind
from queue_service.sdk.jobs.rows.table import Table, format_from_suffix
from queue_service.sdk.jobs.rows.writing import TableWriter


class FileOutput(Output):
    """One file on this machine, with the journal beside it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.format = format_from_suffix(path)
        # Links to one output share a journal, and so its lock.
        self._target = path.resolve() if path.is_symlink() else path
        self.journal = Path(f"{self._target}.journal")

    def __str__(self) -> str:
        return str(self.path)

    def open_table(
        self, table: Table, added: Mapping[str, Kind]
    ) -> AbstractContextManager[TableWriter]:
        return writing.open_writer(self.path, table, added)

    @contextmanager
    def open_lines(self) -> Iterator[WriteLine]:
        with writing.atomic(self.path) as file:
            yield file.write

    def check_place(self) -> None:
        if str(self.path) == "-" or (self.path.exists() and not self.path.is_file()):
            raise JobError(f"-o must name a file, such as out.csv, and '{self}' is not one.")
        if not self.path.resolve().parent.is_dir():
            raise JobError(f"Can't write {self}: there is no folder {self.path.parent}.")

    def check_format(self) -> None:
        writing.check_output(self.path)

    def partial(self) -> Output:
        return FileOutput(self.path.with_name(partial_name(self.path.name)))

    def stamp(self) -> str | None:
        status = self.path.stat() if self.path.exists() else None
        return f"{status.st_size} {status.st_mtime_ns}" if status and status.st_size else None

    def back_up(self) -> str:
        copy = next(name for name in old_names(self._target) if not Path(name).exists())
        shutil.copy2(self._target, copy)
        return copy

    def remove_temp_files(self) -> None:
        writing.remove_temp_files(self.path)


class BucketOutput(Output):
    """One file in a bucket. It is written on this machine, and then uploaded."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._parent, self._name = split_name(url)
        self.format = format_from_suffix(Path(self._name))
        self.journal = journal_for(url)

    def __str__(self) -> str:
        return self._url

    @contextmanager
    def open_table(self, table: Table, added: Mapping[str, Kind]) -> Iterator[TableWriter]:
        with self._uploading() as path, writing.open_writer(path, table, added) as writer:
            yield writer

    @contextmanager
    def open_lines(self) -> Iterator[WriteLine]:
        with self._uploading() as path, writing.atomic(path) as file:
            yield file.write

    def check_place(self) -> None:
        try_to_write(self._folder, self.journal)
        self.stamp()  # This needs the right to read.

    def check_format(self) -> None:
        writing.format_of(self._url)

    def partial(self) -> Output:
        return BucketOutput(posixpath.join(self._parent, partial_name(self._name)))

    def stamp(self) -> str | None:
        file = self._folder.find(self._name)
        return f"{file.size} {file.version}" if file and file.size else None

    def back_up(self) -> str:
        name = next(name for name in old_names(self._name) if not self._folder.find(name))
        self._folder.copy(self._name, copy := posixpath.join(self._parent, name))
        return copy

    def remove_temp_files(self) -> None:
        writing.remove_temp_files(self.journal)

    @cached_property
    def _folder(self) -> BucketFolder:
        return BucketFolder(self._parent)

    @contextmanager
    def _uploading(self) -> Iterator[Path]:
        with writing.temp_folder(self.journal) as folder:
            yield folder / self._name
            self._folder.put(self._name, folder / self._name)
