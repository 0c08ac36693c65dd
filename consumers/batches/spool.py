"""A batch's lines on local disk, where they are validated and sorted in limited memory.

The spool is disposable: a worker that takes over the batch rebuilds it from the file. Its methods
block, so they run in a thread, one at a time.
"""

import io
import json
import sqlite3
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice

from queue_service.base import wording
from queue_service.consumers.batches import run_order
from queue_service.consumers.batches.checking import MAX_ERRORS, FileError, LineValidator
from queue_service.protocol.envelope import RefusedError
from queue_service.protocol.json_lines import UnreadableError, read_lines
from queue_service.protocol.limits import MAX_BATCH_LINES

RANKED_AT_ONCE = 100_000
"""Up to this many lines are ranked before any runs, which takes under a second."""

_HEAD_PART = 100
"""A larger file starts with its first hundredth, although those lines then run apart from their
groups. That is enough for the engines until the rest is ranked."""
_GROUP_BYTES = 4 << 20
_PART_LINES = 1000

# A place is a line's number from 0, without the lines that are blank or left out.
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE lines (line INTEGER PRIMARY KEY, data BLOB);
    CREATE TABLE keys (
        place INTEGER PRIMARY KEY, line INTEGER, custom_id TEXT, path BLOB, output_limit INTEGER
    );
    CREATE TABLE turns (places TEXT);
"""

_REPEATS = f"""
    SELECT line, custom_id, first FROM (
        SELECT custom_id, min(line) AS first FROM keys
        WHERE custom_id IS NOT NULL GROUP BY custom_id HAVING count(*) > 1
    ) JOIN keys USING (custom_id) WHERE line > first ORDER BY line LIMIT {MAX_ERRORS}
"""

_HEAD = {
    "lines": "SELECT line, data FROM keys CROSS JOIN lines USING (line) WHERE place < ?",
    "keys": "SELECT * FROM keys WHERE place < ?",
}
_BY_PATH = "SELECT path, place - :start FROM keys WHERE place >= :start AND path > x'' ORDER BY 1"
_LIMITS = "SELECT output_limit FROM keys WHERE place >= :start ORDER BY place"
_IN_TURN = """
    SELECT line, data FROM turns CROSS JOIN json_each(places)
    CROSS JOIN keys ON place = value + :start CROSS JOIN lines USING (line)
"""


class Spool:
    """A temporary SQLite database of one batch's lines."""

    def __init__(self) -> None:
        self.total = 0
        # With no name, SQLite uses a temporary file that is removed even after a kill.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.executescript(_SCHEMA)
        self._start = 0
        """The first place that was not moved to another spool."""
        self._rows: Iterator[tuple[int, bytes]] = iter(())
        self._has_paths = False
        self._limits: set[int] = set()
        """Up to two of the output limits, to tell whether they differ."""

    def fill(
        self,
        file: io.BufferedReader,
        validator: LineValidator,
        only: Iterable[int] | None,
        *,
        reorder: bool,
    ) -> list[FileError]:
        """Load the lines, or `only` some of them, and return the file's first errors."""
        errors: list[FileError] = []
        try:
            self._store(_among(read_lines(file), only), validator, errors, reorder)
        except UnreadableError as error:
            errors.append(FileError(error.line, "invalid_json_line", str(error)))
        for line, custom_id, first in self._database.execute(_REPEATS):
            message = f"The custom_id {wording.quoted(custom_id)} is also on line {first}."
            errors.append(FileError(line, "duplicate_custom_id", message, "custom_id"))
        if not errors and not self.total:
            return [FileError(None, "empty_file", "The input file has no requests.")]
        return sorted(errors, key=lambda error: error.line or 0)[:MAX_ERRORS]

    @property
    def is_slow_to_rank(self) -> bool:
        return self.total > RANKED_AT_ONCE and not self._keeps_order

    @property
    def _keeps_order(self) -> bool:
        return not self._has_paths and len(self._limits) < 2

    def split_head(self) -> "Spool":
        """Move the file's first lines to a new, ranked spool, to run while the rest is ranked."""
        head = Spool()
        self._start = head.total = self.total // _HEAD_PART
        head._has_paths = self._has_paths
        for table, columns in (("lines", "?, ?"), ("keys", "?, ?, ?, ?, ?")):
            rows = self._database.execute(_HEAD[table], (self._start,))
            head._database.executemany(f"INSERT INTO {table} VALUES ({columns})", rows)
        head.rank()
        return head

    def rank(self) -> None:
        """Decide the run order, which `take` needs."""
        run, start = self._database.execute, {"start": self._start}
        if self._keeps_order:
            self._rows = run("SELECT line, data FROM lines ORDER BY line")
            return
        count = self.total - self._start
        groups = run_order.Groups(count, run(_BY_PATH, start))
        order = groups.arrange(range(count))
        if len(self._limits) > 1:
            limits = array("i", (limit for (limit,) in run(_LIMITS, start)))
            order = groups.arrange(run_order.long_answers_early(order, limits))
        # A load can wait for room for hours, and should hold no memory meanwhile.
        for at in range(0, count, _PART_LINES):
            run(
                "INSERT INTO turns VALUES (?)", (json.dumps(order[at : at + _PART_LINES].tolist()),)
            )
        self._rows = run(_IN_TURN, start)

    def drop(self, lines: list[int]) -> None:
        """Leave out lines. Call it before `rank`."""
        self._database.executemany("DELETE FROM lines WHERE line = ?", zip(lines))

    def take(self, most: int = 1000) -> list[tuple[int, bytes]]:
        """Return the next lines in run order, with their numbers."""
        group, size = [], 0
        for line, data in islice(self._rows, most):
            group.append((line, data))
            if (size := size + len(data)) >= _GROUP_BYTES:
                break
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
        reorder: bool,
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
            path = run_order.path_of(line.body) if reorder else b""
            limit = run_order.limit_of(line.body) if reorder else 0
            self._has_paths |= bool(path)
            if len(self._limits) < 2:
                self._limits.add(limit)
            run("INSERT INTO lines VALUES (?, ?)", (number, data))
            keys = (self.total - 1, number, line.custom_id, path, limit)
            run("INSERT INTO keys VALUES (?, ?, ?, ?, ?)", keys)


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
