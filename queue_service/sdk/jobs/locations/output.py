"""What every kind of output offers to a job, and the names that they give to their files."""

import hashlib
import itertools
import os
import re
import secrets
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from queue_service.sdk.jobs.errors import JobError
from queue_service.sdk.jobs.locations.folders import Folder, split_name
from queue_service.sdk.jobs.rows.kinds import Kind
from queue_service.sdk.jobs.rows.table import Format, Table
from queue_service.sdk.jobs.rows.writing import TableWriter

WriteLine = Callable[[bytes], object]

_SUFFIX = re.compile(r"(\.[A-Za-z0-9]+)?(\.gz)?$", re.IGNORECASE)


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


def suffix_of(name: str) -> str:
    found = _SUFFIX.search(name)
    return found[0] if found else ""


def partial_name(name: str) -> str:
    suffix = suffix_of(name)
    return f"{name.removesuffix(suffix)}.partial{suffix}"


def old_names(name: object) -> Iterator[str]:
    return (f"{name}.old{number if number > 1 else ''}" for number in itertools.count(1))


def journal_for(url: str) -> Path:
    """A journal needs a local disk, so that of a URL is in the user's state folder."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    name = re.sub(r"[^\w.-]", "_", split_name(url)[1], flags=re.ASCII)[:40]
    digest = hashlib.sha256(url.encode(errors="surrogateescape")).hexdigest()[:16]
    return state / "queue-service" / "journals" / f"{name}-{digest}.journal"


def try_to_write(folder: Folder, journal: Path) -> None:
    journal.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    name = f".queue-service-{secrets.token_hex(4)}"
    with tempfile.NamedTemporaryFile() as empty:
        folder.put(name, Path(empty.name))
    # The job itself may never need the right to delete.
    with suppress(JobError):
        folder.delete(name)
