"""Where a job's answers go, and where its journal and temporary files are kept."""

import itertools
import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from queue_service.sdk.jobs.rows import writing
from queue_service.sdk.jobs.rows.kinds import Kind
from queue_service.sdk.jobs.rows.table import Format, Table, format_from_suffix
from queue_service.sdk.jobs.rows.writing import TableWriter


class Output(ABC):
    """The destination of a job's rows. Its `str` names it in messages."""

    format: Format | None
    """The format that its name asks for, if any."""
    journal: Path

    @property
    def scratch(self) -> Path:
        """The folder for the job's temporary files."""
        return self.journal.resolve().parent

    @abstractmethod
    def open_table(
        self, table: Table, added: Mapping[str, Kind]
    ) -> AbstractContextManager[TableWriter]:
        """Open it for the table's rows. They appear only if the block ends without an error."""

    def check(self) -> None:  # noqa: B027
        """Check that a table can be written, before any work is done."""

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

    def check(self) -> None:
        writing.check_output(self.path)

    def stamp(self) -> str | None:
        status = self.path.stat() if self.path.exists() else None
        return f"{status.st_size} {status.st_mtime_ns}" if status and status.st_size else None

    def back_up(self) -> str:
        names = (f"{self._target}.old{n if n > 1 else ''}" for n in itertools.count(1))
        copy = next(name for name in names if not Path(name).exists())
        shutil.copy2(self._target, copy)
        return copy

    def remove_temp_files(self) -> None:
        writing.remove_temp_files(self.path)


def output_at(location: str | Path | Output) -> Output:
    """The output that a user's `-o` names. This reads and writes nothing."""
    return location if isinstance(location, Output) else FileOutput(Path(location))
