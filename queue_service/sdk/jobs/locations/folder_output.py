"""An output that is a folder of numbered files."""

import hashlib
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path

from queue_service.sdk.jobs.errors import JobError
from queue_service.sdk.jobs.locations.folders import File, Folder, folder_at, is_url
from queue_service.sdk.jobs.locations.output import (
    Output,
    WriteLine,
    journal_for,
    old_names,
    try_to_write,
)
from queue_service.sdk.jobs.rows import writing
from queue_service.sdk.jobs.rows.kinds import Kind
from queue_service.sdk.jobs.rows.table import Format, Table, format_from_suffix
from queue_service.sdk.jobs.rows.writing import TableWriter

_COMPLETE = "_SUCCESS"
_PART = re.compile(r"part-\d{5,}\.\w+(\.gz)?", re.IGNORECASE)


class FolderOutput(Output):
    """A folder of numbered files, on this machine or in a bucket.

    The files are moved in once all are written. `_SUCCESS` is absent meanwhile, and comes last.
    """

    def __init__(self, location: str, suffix: str) -> None:
        """`suffix` is that of the files. If it is empty, they take after the input."""
        self._suffix = suffix
        self.format = format_from_suffix(Path(f"part{suffix}"))
        if is_url(location):
            self.location = self._target = location
            self.journal = journal_for(location)
        else:
            path = Path(location)
            is_named = path.name not in ("", "..") and not path.is_symlink()
            self.location, self._target = str(path), str(path if is_named else path.resolve())
            self.journal = Path(f"{self._target}.journal")

    def __str__(self) -> str:
        return posixpath.join(self.location, "")

    def first_parts(self) -> list[str]:
        """The names that its first file may get."""
        suffixes = [self._suffix] if self._suffix else [".parquet", ".jsonl"]
        return [writing.part_name(0, suffix) for suffix in suffixes]

    def format_for(self, table: Table) -> Format:
        return self.format or ("parquet" if table.format == "parquet" else "jsonl")

    @contextmanager
    def open_table(self, table: Table, added: Mapping[str, Kind]) -> Iterator[TableWriter]:
        suffix = self._suffix or f".{self.format_for(table)}"
        with self._publishing() as folder:  # noqa: SIM117
            with writing.open_parts_writer(folder, suffix, table, added) as writer:
                yield writer

    @contextmanager
    def open_lines(self) -> Iterator[WriteLine]:
        with self._publishing() as folder:  # noqa: SIM117
            with writing.in_parts(
                folder, self._suffix or ".jsonl", lambda file: nullcontext(file.write)
            ) as write:
                yield write

    def check_place(self) -> None:
        if self._suffix and self.format not in ("parquet", "jsonl"):
            raise JobError(
                f"{self} is a folder, which can hold Parquet or JSON lines. Give a file's name, "
                "or a name such as 'out/*.parquet' or 'out/*.jsonl'."
            )
        path = Path(self.location)
        if not is_url(self.location) and not path.resolve().parent.is_dir():
            raise JobError(f"Can't write {self}: there is no folder {path.parent}.")
        if not is_url(self.location) and path.exists() and not path.is_dir():
            raise JobError(f"Can't write {self}: {path} is a file.")
        for name, _, _ in self._folder.files(depth=None):
            if not (name.startswith(".") or name == _COMPLETE or _PART.fullmatch(name)):
                raise JobError(
                    f"{self} is a folder with other files, such as {name}. Give -o a new folder."
                )
        if is_url(self.location):
            try_to_write(self._folder, self.journal)
        elif path.exists() and not os.access(path, os.W_OK):
            raise JobError(f"Can't write {self}: Permission denied.")

    def check_format(self) -> None:
        if self._suffix:
            writing.format_of(f"{self}*{self._suffix}")

    def partial(self) -> Output:
        return FolderOutput(f"{self._target}.partial", self._suffix)

    def stamp(self) -> str | None:
        parts = self._parts()
        return hashlib.sha256(repr(parts).encode()).hexdigest() if parts else None

    def back_up(self) -> str:
        copy = next(name for name in old_names(self._target) if _is_free(name))
        for file in self._parts():
            self._folder.copy(file.name, f"{copy}/{file.name}")
        return f"{copy}/"

    def remove_temp_files(self) -> None:
        writing.remove_temp_files(self.journal)

    @cached_property
    def _folder(self) -> Folder:
        return folder_at(self.location)

    def _parts(self) -> list[File]:
        return sorted(file for file in self._folder.files(depth=1) if _PART.fullmatch(file.name))

    @contextmanager
    def _publishing(self) -> Iterator[Path]:
        with writing.temp_folder(self.journal) as staged:
            yield staged
            names, earlier = sorted(path.name for path in staged.iterdir()), self._parts()
            if earlier:
                self._folder.delete(_COMPLETE)
            for name in names:
                self._folder.put(name, staged / name)
            for name in {file.name for file in earlier}.difference(names):
                self._folder.delete(name)
            (staged / _COMPLETE).touch()
            self._folder.put(_COMPLETE, staged / _COMPLETE)


def _is_free(location: str) -> bool:
    return not (
        any(folder_at(location).files(None)) if is_url(location) else Path(location).exists()
    )
