"""The journal: a SQLite file beside the output that records what a job has sent and received.

A row is identified by its request's fingerprint and its occurrence, which counts the identical rows
before it. So a row keeps its answer when an edit moves it, and no two rows share an answer.

Each row that is sent gets a number, and a batch is a range of numbers that starts at `first`. A
number lasts while its batch is open or its result is stored. A row with no number is unsent.
"""

import secrets
import sqlite3
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from queue_service.sdk.jobs.errors import JobError
from queue_service.sdk.jobs.items import Item, custom_id_text

_THIS_RUN = """
CREATE TEMP TABLE given (position INTEGER PRIMARY KEY, line, fingerprint, label, model);
CREATE TEMP TABLE occurrences (position INTEGER PRIMARY KEY, occurrence);
CREATE TEMP TABLE repeats (position INTEGER PRIMARY KEY, first_line);
CREATE TEMP TABLE served (model PRIMARY KEY);
CREATE TEMP VIEW numbered AS
    SELECT position, fingerprint, occurrence, model, number
    FROM given LEFT JOIN occurrences USING (position)
    LEFT JOIN sent USING (fingerprint, occurrence);
CREATE TEMP VIEW unsent AS
    SELECT * FROM numbered WHERE number IS NULL AND coalesce(model, 0) IN served;
CREATE TEMP VIEW answered AS
    SELECT number, model AS asked_model,
        json_extract(CAST(result AS TEXT), '$.response.body.model') AS model,
        json_extract(CAST(result AS TEXT), '$.revision') AS revision,
        julianday(json_extract(CAST(result AS TEXT), '$.finished_at')) AS finished_at
    FROM numbered JOIN results USING (number) WHERE number NOT IN failures;
"""

VERSION = 1
_APPLICATION = int.from_bytes(b"qsrj")

_TABLES = f"""
BEGIN;
CREATE TABLE batches (
    first INTEGER PRIMARY KEY, count INTEGER NOT NULL, key TEXT NOT NULL, file_id TEXT, id TEXT
);
CREATE TABLE sent (
    number INTEGER PRIMARY KEY, fingerprint BLOB NOT NULL, occurrence INTEGER NOT NULL,
    UNIQUE (fingerprint, occurrence)
);
CREATE TABLE results (number INTEGER PRIMARY KEY, result BLOB NOT NULL);
CREATE TABLE failures (number INTEGER PRIMARY KEY);
CREATE TABLE output (stamp TEXT NOT NULL);
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {VERSION};
COMMIT;
"""


@dataclass(slots=True)
class JournalBatch:
    """A batch as the journal records it: a range of row numbers, and its ids on the service."""

    first: int
    count: int
    key: str
    """The idempotency key of its upload and its creation."""
    file_id: str | None = None
    id: str | None = None

    @property
    def span(self) -> tuple[int, int]:
        return self.first, self.first + self.count - 1


class RepeatedIds(NamedTuple):
    """How many rows repeat an earlier row's id, and the first example."""

    rows: int
    custom_id: str
    first_line: int
    line: int


class Weights(NamedTuple):
    """A model and revision that answered some of this run's rows."""

    asked_model: str | None
    model: str | None
    revision: str | None
    is_known: bool
    """False for answers from a release whose batches did not name the revision."""
    rows: int

    def __str__(self) -> str:
        revision = f"revision {self.revision}" if self.revision else "an unknown revision"
        return f"{self.model} at {revision}"


class Journal:
    """Every query on the journal, whose temporary tables hold this run's rows."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._db = database
        database.executescript(_THIS_RUN)

    def add_items(self, items: Iterable[Item]) -> None:
        """Record this run's rows. Invalid ones are left out, but still take up a position."""
        rows = (
            (position, item.line, item.fingerprint, custom_id_text(item.custom_id), item.model)
            for position, item in enumerate(items)
            if item.failure is None
        )
        with self._db:
            self._db.executemany("INSERT INTO given VALUES (?, ?, ?, ?, ?)", rows)
            self._db.execute(
                "INSERT INTO occurrences SELECT position,"
                " row_number() OVER (PARTITION BY fingerprint ORDER BY position)"
                " FROM given ORDER BY position"
            )
            self._db.execute(
                "INSERT INTO repeats SELECT position, first_line FROM ("
                " SELECT position, row_number() OVER same AS n,"
                " first_value(line) OVER same AS first_line FROM given WHERE label IS NOT NULL"
                " WINDOW same AS (PARTITION BY label ORDER BY position)) WHERE n > 1"
            )

    def repeat(self) -> RepeatedIds | None:
        """Find rows that have the same id as an earlier row."""
        found = self._db.execute(
            "SELECT (SELECT count(*) FROM repeats), label, first_line, line"
            " FROM repeats JOIN given USING (position) ORDER BY position LIMIT 1"
        ).fetchone()
        return found and RepeatedIds(*found)

    def counts(self) -> tuple[int, int]:
        """Count this run's valid rows that have no result, and those that have failed."""
        [(left, failed)] = self._db.execute(
            "SELECT total(results.number IS NULL), total(failures.number IS NOT NULL)"
            " FROM numbered LEFT JOIN results USING (number) LEFT JOIN failures USING (number)"
        )
        return int(left), int(failed)

    def set_models(self, models: Collection[str | None]) -> None:
        """Count only the rows of these models as unsent. None stands for the default model."""
        with self._db:
            self._db.execute("DELETE FROM served")
            self._db.executemany(
                "INSERT OR IGNORE INTO served VALUES (coalesce(?, 0))", zip(models)
            )

    def unsent(self) -> Iterator[tuple[int, int, bool]]:
        """Yield each unsent row's position, its occurrence, and whether its id is a repeat."""
        return self._db.execute(
            "SELECT position, occurrence, position IN (SELECT position FROM repeats)"
            " FROM unsent ORDER BY position"
        )

    def open_batch(self, last_position: int) -> JournalBatch:
        """Start a batch, by numbering the unsent rows up to a position."""
        [(last,)] = self._db.execute(
            "SELECT max((SELECT coalesce(max(number), 0) FROM sent),"
            " (SELECT coalesce(max(first + count - 1), 0) FROM batches))"
        )
        with self._db:
            count = self._db.execute(
                "INSERT INTO sent SELECT ? + row_number() OVER (ORDER BY position),"
                " fingerprint, occurrence FROM unsent WHERE position <= ?",
                (last, last_position),
            ).rowcount
            batch = JournalBatch(last + 1, count, secrets.token_hex(16))
            self._db.execute(
                "INSERT INTO batches (first, count, key) VALUES (?, ?, ?)",
                (batch.first, count, batch.key),
            )
        return batch

    def batches(self) -> list[JournalBatch]:
        return [
            JournalBatch(*row) for row in self._db.execute("SELECT * FROM batches ORDER BY first")
        ]

    def save(self, batch: JournalBatch) -> None:
        with self._db:
            self._db.execute(
                "UPDATE batches SET file_id = ?, id = ? WHERE first = ?",
                (batch.file_id, batch.id, batch.first),
            )

    def unwanted(self, batch: JournalBatch, limit: int) -> list[int]:
        """The lines of a batch that match no row of this run."""
        found = self._db.execute(
            "SELECT number FROM sent WHERE number BETWEEN ?1 AND ?2"
            " EXCEPT SELECT number FROM numbered WHERE number BETWEEN ?1 AND ?2 LIMIT ?3",
            (*batch.span, limit),
        )
        return [number - batch.first + 1 for (number,) in found]

    def mark_unsent(self, batch: JournalBatch, lines: list[int]) -> None:
        """Mark the rows of these lines as unsent."""
        numbers = ((batch.first + line - 1,) for line in lines)
        with self._db:
            self._db.executemany("DELETE FROM sent WHERE number = ?", numbers)

    def awaited(self, batch: JournalBatch) -> set[int]:
        """The lines of a batch that match a row of this run and have no result yet."""
        found = self._db.execute(
            "SELECT number FROM numbered WHERE number BETWEEN ? AND ?"
            " AND number NOT IN (SELECT number FROM results)",
            batch.span,
        )
        return {number - batch.first + 1 for (number,) in found}

    def stored_up_to(self, batch: JournalBatch) -> int:
        """The line before the first one whose result is still to be stored."""
        [(first,)] = self._db.execute(
            "SELECT min(number) FROM sent WHERE number BETWEEN ? AND ?"
            " AND number NOT IN (SELECT number FROM results)",
            batch.span,
        )
        return batch.count if first is None else int(first) - batch.first

    def store(self, batch: JournalBatch, results: list[tuple[int, bool, bytes]]) -> None:
        """Store results, each given as (line, whether it failed, encoded result)."""
        before = batch.first - 1
        with self._db:
            self._db.executemany(
                "INSERT OR IGNORE INTO results SELECT number, ? FROM sent WHERE number = ?",
                ((result, before + line) for line, _, result in results),
            )
            self._db.executemany(
                "INSERT OR IGNORE INTO failures SELECT number FROM sent WHERE number = ?",
                ((before + line,) for line, has_failed, _ in results if has_failed),
            )

    def close_batch(self, batch: JournalBatch) -> None:
        """Remove the batch, and mark its rows that have no result as unsent."""
        with self._db:
            self._db.execute(
                "DELETE FROM sent WHERE number BETWEEN ? AND ?"
                " AND NOT EXISTS (SELECT 1 FROM results WHERE number = sent.number)",
                batch.span,
            )
            self._db.execute("DELETE FROM batches WHERE first = ?", (batch.first,))

    def discard_failures(self) -> None:
        with self._db:
            self._db.execute("DELETE FROM results WHERE number IN failures")
            self._db.execute("DELETE FROM sent WHERE number IN failures")
            self._db.execute("DELETE FROM failures")

    def weights(self) -> list[Weights]:
        """The weights that answered, grouped by requested model, with the most recent first."""
        found = self._db.execute(
            "SELECT asked_model, model, revision, finished_at IS NOT NULL, count(*) FROM answered"
            " GROUP BY 1, 2, 3, 4 ORDER BY 1, max(finished_at) DESC"
        )
        return list(map(Weights._make, found))

    def mixed_weights(self) -> list[list[Weights]]:
        """For each model that answered with several weights, those weights."""
        by_model = groupby(self.weights(), key=lambda weights: weights.asked_model)
        groups = (list(group) for _, group in by_model)
        return [group for group in groups if len({(w.model, w.revision) for w in group}) > 1]

    def discard_answers(self, weights: Weights) -> None:
        """Delete the answers from these weights, and mark their rows as unsent."""
        with self._db:
            self._db.execute(
                "DELETE FROM sent WHERE number IN (SELECT number FROM answered"
                " WHERE (asked_model, model, revision, finished_at IS NOT NULL) IS (?, ?, ?, ?))",
                weights[:4],
            )
            self._db.execute("DELETE FROM results WHERE number NOT IN (SELECT number FROM sent)")

    def results(self) -> Iterator[tuple[int | None, bytes | None]]:
        """The number and result of each valid row, in input order."""
        return self._db.execute(
            "SELECT number, result FROM numbered LEFT JOIN results USING (number) ORDER BY position"
        )

    def reject(self, number: int) -> None:
        """Count a success as a failure, as of the next `commit`."""
        self._db.execute("INSERT OR IGNORE INTO failures VALUES (?)", (number,))

    def commit(self) -> None:
        self._db.commit()

    def wrote(self, stamp: str) -> bool:
        """Whether this job wrote the output file that has this stamp."""
        return bool(self._db.execute("SELECT 1 FROM output WHERE stamp = ?", (stamp,)).fetchall())

    def record_output(self, stamp: str) -> None:
        with self._db:
            self._db.execute("DELETE FROM output")
            self._db.execute("INSERT INTO output VALUES (?)", (stamp,))


@contextmanager
def open_journal(path: Path) -> Iterator[sqlite3.Connection]:
    """Open and lock the journal. The operating system releases the lock if the process dies."""
    try:
        if not path.exists():
            path.touch(mode=0o600)
        with closing(sqlite3.connect(path, timeout=0.2)) as database:
            _prepare(database, path)
            yield database
    except sqlite3.DatabaseError as error:
        raise JobError(_explain(error, path)) from None


def _prepare(database: sqlite3.Connection, path: Path) -> None:
    database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE;")
    [(application, version, tables)] = database.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    )
    database.rollback()
    if tables and application != _APPLICATION:
        raise JobError(_not_a_journal(path))
    if tables and version != VERSION:
        raise JobError(
            f"{path} is a journal of format {version}, and this queue-service reads format "
            f"{VERSION}. Use the release that wrote it, or delete it to start over."
        )
    database.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA temp_store = FILE;"
    )
    if not tables:
        database.executescript(_TABLES)


def _explain(error: sqlite3.DatabaseError, path: Path) -> str:
    name = getattr(error, "sqlite_errorname", "")
    if name.startswith("SQLITE_BUSY"):
        return f"Another run holds {path}. Wait for it, stop it, or choose another -o."
    if name == "SQLITE_NOTADB":
        return _not_a_journal(path)
    if name.startswith("SQLITE_CORRUPT"):
        return f"{path} is damaged. Delete it to start over."
    if name == "SQLITE_FULL":
        return f"The disk of {path}, or of TMPDIR, is full. Free some space and run this again."
    return f"Can't use the journal {path}: {error}."


def _not_a_journal(path: Path) -> str:
    return f"The job's journal goes in {path}, but that is another file. Move it, or change -o."
