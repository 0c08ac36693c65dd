"""A batch's lines on local disk, where they are validated and sorted in limited memory.

The spool is disposable: a worker that takes over the batch rebuilds it from the file. Its methods
block, so they run in a thread, one at a time.
"""

import io
import sqlite3
from collections.abc import Iterable, Iterator

from queue_service.base import wording
from queue_service.consumers.batches import prefix_order
from queue_service.consumers.batches.checking import MAX_ERRORS, FileError, LineValidator
from queue_service.protocol.envelope import RefusedError
from queue_service.protocol.json_lines import UnreadableError, read_lines
from queue_service.protocol.limits import MAX_BATCH_LINES

_GROUP_BYTES = 4 << 20

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE lines (line INTEGER PRIMARY KEY, data BLOB);
    CREATE TABLE keys (line INTEGER PRIMARY KEY, custom_id TEXT, path BLOB);
    CREATE TABLE shared (path BLOB, line INTEGER);
    CREATE TABLE turns (turn INTEGER PRIMARY KEY, line INTEGER);
"""

_REPEATS = f"""
    SELECT line, custom_id, first FROM (
        SELECT custom_id, min(line) AS first FROM keys
        WHERE custom_id IS NOT NULL GROUP BY custom_id HAVING count(*) > 1
    ) JOIN keys USING (custom_id) WHERE line > first ORDER BY line LIMIT {MAX_ERRORS}
"""

_NEXT = "SELECT turn, line, data FROM turns CROSS JOIN lines USING (line) WHERE turn > ? LIMIT ?"


class Spool:
    """A temporary SQLite database of one batch's lines."""

    def __init__(self) -> None:
        self.total = 0
        # With no name, SQLite uses a temporary file that is removed even after a kill.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.executescript(_SCHEMA)
        self._turn = 0
        self._has_paths = False

    def fill(
        self,
        file: io.BufferedReader,
        validator: LineValidator,
        only: Iterable[int] | None,
        *,
        by_prefix: bool,
    ) -> list[FileError]:
        """Load the lines, or `only` some of them, and return the file's first errors."""
        errors: list[FileError] = []
        try:
            self._store(_among(read_lines(file), only), validator, errors, by_prefix)
        except UnreadableError as error:
            errors.append(FileError(error.line, "invalid_json_line", str(error)))
        for line, custom_id, first in self._database.execute(_REPEATS):
            message = f"The custom_id {wording.quoted(custom_id)} is also on line {first}."
            errors.append(FileError(line, "duplicate_custom_id", message, "custom_id"))
        if not errors and not self.total:
            return [FileError(None, "empty_file", "The input file has no requests.")]
        return sorted(errors, key=lambda error: error.line or 0)[:MAX_ERRORS]

    def rank(self) -> None:
        run = self._database.execute
        if not self._has_paths:
            run("INSERT INTO turns (line) SELECT line FROM keys ORDER BY line")
            return
        shared = prefix_order.cut_to_shared(run("SELECT path, line FROM keys ORDER BY path"))
        self._database.executemany("INSERT INTO shared VALUES (?, ?)", shared)
        run("INSERT INTO turns (line) SELECT line FROM shared ORDER BY path, line")

    def drop(self, lines: list[int]) -> None:
        self._database.executemany("DELETE FROM lines WHERE line = ?", zip(lines))

    def take(self, most: int = 1000) -> list[tuple[int, bytes]]:
        """Return the next lines in run order, with their numbers."""
        group, size = [], 0
        rows = self._database.execute(_NEXT, (self._turn, most))
        for self._turn, line, data in rows:
            group.append((line, data))
            if (size := size + len(data)) >= _GROUP_BYTES:
                break
        rows.close()
        return group

    def interrupt(self) -> None:
        """Abort the running statement. Safe to call from any thread."""
        self._database.interrupt()

    def close(self) -> None:
        self._database.close()

    def _store(
        self,
        lines: Iterable[tuple[int, bytes | None]],
        validator: LineValidator,
        errors: list[FileError],
        by_prefix: bool,
    ) -> None:
        run = self._database.execute
        for number, data in lines:
            self.total += 1
            if self.total > MAX_BATCH_LINES:
                message = f"The file is over the limit of {MAX_BATCH_LINES:,} lines."
                errors.append(FileError(number, "too_many_tasks", message))
                return
            try:
                line = validator.check(data)
            except RefusedError as refusal:
                errors.append(FileError(number, refusal.code, str(refusal), refusal.param))
                if len(errors) == MAX_ERRORS:
                    return
                continue
            path = prefix_order.path_of(line.body) if by_prefix else b""
            self._has_paths |= bool(path)
            run("INSERT INTO lines VALUES (?, ?)", (number, data))
            run("INSERT INTO keys VALUES (?, ?, ?)", (number, line.custom_id, path))


def _among(
    lines: Iterator[tuple[int, bytes | None]], only: Iterable[int] | None
) -> Iterator[tuple[int, bytes | None]]:
    """Yield the lines whose numbers are in `only`. Both inputs are in ascending order."""
    if only is None:
        yield from lines
        return
    for wanted in only:
        for number, data in lines:
            if number == wanted:
                yield number, data
                break
