"""What a job has sent and got back. All of its SQL is here, or in `journal_file.py`.

A row is known by the fingerprint of its request and by its occurrence, which counts the identical
rows before it. So it keeps its answer wherever an edit moves it, and no two rows share one.

Each row that is sent gets a number, and a batch is a range of numbers: line 1 is its `first`. A
number lasts while its batch is open or its result is stored, and a row with no number is sent.
"""

import secrets
import sqlite3
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from queue_service.tools.jobs.items import Item, label_text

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


@dataclass(slots=True)
class Batch:
    first: int
    count: int
    key: str
    """Makes its upload and its creation safe to repeat."""
    file_id: str | None = None
    id: str | None = None

    @property
    def span(self) -> tuple[int, int]:
        return self.first, self.first + self.count - 1


class Repeat(NamedTuple):
    rows: int
    label: str
    first_line: int
    line: int


class Weights(NamedTuple):
    """The model and revision that some of this run's rows were answered by."""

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
    def __init__(self, database: sqlite3.Connection) -> None:
        self._db = database
        database.executescript(_THIS_RUN)

    def take_in(self, items: Iterable[Item]) -> None:
        """Note this run's rows. Those with a fault are left out, and keep their position."""
        rows = (
            (position, item.line, item.fingerprint, label_text(item.label), item.model)
            for position, item in enumerate(items)
            if item.fault is None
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

    def repeat(self) -> Repeat | None:
        """How many rows have the id of an earlier one, and the first of them."""
        found = self._db.execute(
            "SELECT (SELECT count(*) FROM repeats), label, first_line, line"
            " FROM repeats JOIN given USING (position) ORDER BY position LIMIT 1"
        ).fetchone()
        return found and Repeat(*found)

    def counts(self) -> tuple[int, int]:
        """Of this run's sound rows: those that have no result, and those that have failed."""
        [(left, failed)] = self._db.execute(
            "SELECT total(results.number IS NULL), total(failures.number IS NOT NULL)"
            " FROM numbered LEFT JOIN results USING (number) LEFT JOIN failures USING (number)"
        )
        return int(left), int(failed)

    def serve(self, models: Collection[str | None]) -> None:
        """Only the rows of these models count as unsent. None is the default one."""
        with self._db:
            self._db.execute("DELETE FROM served")
            self._db.executemany(
                "INSERT OR IGNORE INTO served VALUES (coalesce(?, 0))", zip(models)
            )

    def unsent(self) -> Iterator[tuple[int, int, bool]]:
        """Each one's position and occurrence, and whether its id is that of an earlier row."""
        return self._db.execute(
            "SELECT position, occurrence, position IN (SELECT position FROM repeats)"
            " FROM unsent ORDER BY position"
        )

    def open_batch(self, last_position: int) -> Batch:
        """Number the unsent rows up to a position."""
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
            batch = Batch(last + 1, count, secrets.token_hex(16))
            self._db.execute(
                "INSERT INTO batches (first, count, key) VALUES (?, ?, ?)",
                (batch.first, count, batch.key),
            )
        return batch

    def batches(self) -> list[Batch]:
        return [Batch(*row) for row in self._db.execute("SELECT * FROM batches ORDER BY first")]

    def save(self, batch: Batch) -> None:
        with self._db:
            self._db.execute(
                "UPDATE batches SET file_id = ?, id = ? WHERE first = ?",
                (batch.file_id, batch.id, batch.first),
            )

    def unwanted(self, batch: Batch, limit: int) -> list[int]:
        """The lines of a batch that no row of this run stands for."""
        found = self._db.execute(
            "SELECT number FROM sent WHERE number BETWEEN ?1 AND ?2"
            " EXCEPT SELECT number FROM numbered WHERE number BETWEEN ?1 AND ?2 LIMIT ?3",
            (*batch.span, limit),
        )
        return [number - batch.first + 1 for (number,) in found]

    def disown(self, batch: Batch, lines: list[int]) -> None:
        """Their rows are unsent again."""
        numbers = ((batch.first + line - 1,) for line in lines)
        with self._db:
            self._db.executemany("DELETE FROM sent WHERE number = ?", numbers)

    def awaited(self, batch: Batch) -> set[int]:
        """The lines of a batch that have no result yet, and that a row of this run stands for."""
        found = self._db.execute(
            "SELECT number FROM numbered WHERE number BETWEEN ? AND ?"
            " AND number NOT IN (SELECT number FROM results)",
            batch.span,
        )
        return {number - batch.first + 1 for (number,) in found}

    def stored_up_to(self, batch: Batch) -> int:
        """The line before the first one whose result is still to be stored."""
        [(first,)] = self._db.execute(
            "SELECT min(number) FROM sent WHERE number BETWEEN ? AND ?"
            " AND number NOT IN (SELECT number FROM results)",
            batch.span,
        )
        return batch.count if first is None else int(first) - batch.first

    def store(self, batch: Batch, results: list[tuple[int, bool, bytes]]) -> None:
        """Each is a line's number, whether it failed, and its result."""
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

    def close_batch(self, batch: Batch) -> None:
        """Its rows that have no result are unsent again."""
        with self._db:
            self._db.execute(
                "DELETE FROM sent WHERE number BETWEEN ? AND ?"
                " AND NOT EXISTS (SELECT 1 FROM results WHERE number = sent.number)",
                batch.span,
            )
            self._db.execute("DELETE FROM batches WHERE first = ?", (batch.first,))

    def forget_failures(self) -> None:
        with self._db:
            self._db.execute("DELETE FROM results WHERE number IN failures")
            self._db.execute("DELETE FROM sent WHERE number IN failures")
            self._db.execute("DELETE FROM failures")

    def weights(self) -> list[Weights]:
        """By the model that rows ask for. The weights of its latest answer come first."""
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

    def forget_answers(self, weights: Weights) -> None:
        """Their rows are unsent again."""
        with self._db:
            self._db.execute(
                "DELETE FROM sent WHERE number IN (SELECT number FROM answered"
                " WHERE (asked_model, model, revision, finished_at IS NOT NULL) IS (?, ?, ?, ?))",
                weights[:4],
            )
            self._db.execute("DELETE FROM results WHERE number NOT IN (SELECT number FROM sent)")

    def results(self) -> Iterator[tuple[int | None, bytes | None]]:
        """The number and result of each sound row, in order."""
        return self._db.execute(
            "SELECT number, result FROM numbered LEFT JOIN results USING (number) ORDER BY position"
        )

    def reject(self, number: int) -> None:
        """Count a success as a failure, as of the next `commit`."""
        self._db.execute("INSERT OR IGNORE INTO failures VALUES (?)", (number,))

    def commit(self) -> None:
        self._db.commit()

    def wrote(self, stamp: str) -> bool:
        return bool(self._db.execute("SELECT 1 FROM output WHERE stamp = ?", (stamp,)).fetchall())

    def note_output(self, stamp: str) -> None:
        with self._db:
            self._db.execute("DELETE FROM output")
            self._db.execute("INSERT INTO output VALUES (?)", (stamp,))
