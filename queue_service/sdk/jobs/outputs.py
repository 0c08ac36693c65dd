"""Where a job's answers go, and where its journal and temporary files are kept."""

import hashlib
import itertools
import os
import posixpath
import re
import secrets
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path

from queue_service.sdk.jobs.errors import JobError
from queue_service.sdk.jobs.locations.folders import (
    BucketFolder,
    File,
    Folder,
    folder_at,
    is_url,
    split_name,
)
from queue_service.sdk.jobs.rows import writing
from queue_service.sdk.jobs.rows.kinds import Kind
from queue_service.sdk.jobs.rows.table import Format, Table, format_from_suffix
from queue_service.sdk.jobs.rows.writing import TableWriter

WriteLine = Callable[[bytes], object]

_COMPLETE = "_SUCCESS"
_SUFFIX = re.compile(r"(\.[A-Za-z0-9]+)?(\.gz)?$", re.IGNORECASE)
_PART = re.compile(r"part-\d{5,}\.\w+(\.gz)?", re.IGNORECASE)


class Output(ABC):
    """The destination of a job's rows. Its `str` names it in messages."""

    format: Format | None
    """The format that its name asks for, if any."""
    journal: Path

    @property
    def scratch(self) -> Path:
        """The folder for the job's temporary files."""
        return self.journal.resolve().parent

    def format_for(self, table: Table) -> Format | None:
        """The format in which it would hold this table."""
        return self.format

    @abstractmethod
    def open_table(
        self, table: Table, added: Mapping[str, Kind]
    ) -> AbstractContextManager[TableWriter]:
        """Open it for the table's rows. They appear only if the block ends without an error."""

    def open_lines(self) -> AbstractContextManager[WriteLine]:
        """Open it likewise for JSON lines."""
        raise NotImplementedError

    def check_place(self) -> None:  # noqa: B027
        """Check that it can be written, before any work is done."""

    def check_format(self) -> None:  # noqa: B027
        """Check that it can hold a table."""

    def partial(self) -> "Output":
        """The place beside it for the rows that an unfinished job has so far."""
        raise NotImplementedError

    def stamp(self) -> str | None:
        """A value that changes when the content does. None if there is none to lose."""
        return None

    def back_up(self) -> str:
        """Copy the content that `stamp` found to an unused name, and return that name."""
        raise NotImplementedError

    def remove_temp_files(self) -> None:  # noqa: B027
        """Delete what a killed writer left behind. The caller must hold the journal."""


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
        return FileOutput(self.path.with_name(_partial_name(self.path.name)))

    def stamp(self) -> str | None:
        status = self.path.stat() if self.path.exists() else None
        return f"{status.st_size} {status.st_mtime_ns}" if status and status.st_size else None

    def back_up(self) -> str:
        copy = next(name for name in _old_names(self._target) if not Path(name).exists())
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
        self.journal = _journal_for(url)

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
        _try_to_write(self._folder, self.journal)
        self.stamp()  # This needs the right to read.

    def check_format(self) -> None:
        writing.format_of(self._url)

    def partial(self) -> Output:
        return BucketOutput(posixpath.join(self._parent, _partial_name(self._name)))

    def stamp(self) -> str | None:
        file = self._folder.find(self._name)
        return f"{file.size} {file.version}" if file and file.size else None

    def back_up(self) -> str:
        name = next(name for name in _old_names(self._name) if not self._folder.find(name))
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
            self.journal = _journal_for(location)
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
            _try_to_write(self._folder, self.journal)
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
        copy = next(name for name in _old_names(self._target) if _is_free(name))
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


def output_at(location: str | Path | Output) -> Output:
    """The output that a user's `-o` names. This writes nothing."""
    if isinstance(location, Output):
        return location
    parent, name = split_name(text := os.path.expanduser(location))  # noqa: PTH111
    is_folder = not name or (not is_url(text) and Path(text).is_dir())
    if not text or "*" in parent or ("*" in name and name != f"*{_suffix_of(name)}"):
        raise JobError(
            f"-o must name a file or a folder, and '{text}' is neither. "
            "To give the format of a folder's files, write 'out/*.parquet' or 'out/*.jsonl'."
        )
    if not is_folder and "*" not in name:
        return BucketOutput(text) if is_url(text) else FileOutput(Path(text))
    folder = (text if is_folder and name else parent) or "."
    if is_url(folder) and not split_name(folder)[1]:
        raise JobError(f"-o must name a folder in the bucket, such as {folder}/out/.")
    # Spark names a folder after the format of its files.
    has_format = format_from_suffix(Path(folder)) is not None
    return FolderOutput(folder, _suffix_of(name if not is_folder else folder if has_format else ""))


def _suffix_of(name: str) -> str:
    found = _SUFFIX.search(name)
    return found[0] if found else ""


def _partial_name(name: str) -> str:
    suffix = _suffix_of(name)
    return f"{name.removesuffix(suffix)}.partial{suffix}"


def _old_names(name: object) -> Iterator[str]:
    return (f"{name}.old{number if number > 1 else ''}" for number in itertools.count(1))


def _is_free(location: str) -> bool:
    return not (
        any(folder_at(location).files(None)) if is_url(location) else Path(location).exists()
    )


def _journal_for(url: str) -> Path:
    """A journal needs a local disk, so that of a URL is in the user's state folder."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    name = re.sub(r"[^\w.-]", "_", split_name(url)[1], flags=re.ASCII)[:40]
    digest = hashlib.sha256(url.encode(errors="surrogateescape")).hexdigest()[:16]
    return state / "queue-service" / "journals" / f"{name}-{digest}.journal"


def _try_to_write(folder: Folder, journal: Path) -> None:
    journal.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    name = f".queue-service-{secrets.token_hex(4)}"
    with tempfile.NamedTemporaryFile() as empty:
        folder.put(name, Path(empty.name))
    # The job itself may never need the right to delete.
    with suppress(JobError):
        folder.delete(name)
