"""The journal: a SQLite file beside the output that records what a job has sent and received.

A row is identified by its request's fingerprint and its occurrence, which counts the identical rows
before it. So a row keeps its answer when an edit moves it, and sampled rows never share an answer.

A request that always gets the same answer has a *shared* fingerprint as well, which leaves out the
row's id. It is sent once, under that one, and its later rows are *duplicates* of the first. Earlier
releases sent every row under its own fingerprint, so a row looks there first, and a duplicate also
looks under the first row's.

Each row that is sent gets a number, and a batch is a range of numbers that starts at `first`. A
number lasts while its batch is open or its result is stored. A row with no number is unsent.
"""

import secrets
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from queue_service.sdk.jobs.items import Item, custom_id_text

_THIS_RUN = """
CREATE TEMP TABLE given (
    position INTEGER PRIMARY KEY, line, fingerprint, shared, label, model, size
);
CREATE TEMP TABLE occurrences (position INTEGER PRIMARY KEY, occurrence);
CREATE TEMP TABLE repeats (position INTEGER PRIMARY KEY, first_line);
CREATE TEMP TABLE duplicates (position INTEGER PRIMARY KEY, first_fingerprint);
CREATE TEMP TABLE served (model PRIMARY KEY);
CREATE TEMP TABLE sample (position INTEGER PRIMARY KEY);
CREATE TEMP VIEW numbered AS
    SELECT position, model, size, first_fingerprint IS NOT NULL AS is_duplicate,
        coalesce(shared, g.fingerprint) AS fingerprint,
        CASE WHEN shared IS NULL THEN o.occurrence ELSE 1 END AS occurrence,
        coalesce(
            own.number,
            (SELECT number FROM sent WHERE fingerprint = shared AND occurrence = 1),
            (SELECT number FROM sent WHERE fingerprint = first_fingerprint AND occurrence = 1)
        ) AS number
    FROM given g LEFT JOIN occurrences o USING (position) LEFT JOIN duplicates USING (position)
    LEFT JOIN sent own ON own.fingerprint = g.fingerprint AND own.occurrence = o.occurrence;
CREATE TEMP VIEW unsent AS
    SELECT * FROM numbered WHERE number IS NULL AND NOT is_duplicate
    AND coalesce(model, 0) IN served AND (position IN sample OR NOT EXISTS (SELECT 1 FROM sample));
CREATE TEMP VIEW answered AS
    SELECT number, model AS asked_model,
        json_extract(CAST(result AS TEXT), '$.response.body.model') AS model,
        json_extract(CAST(result AS TEXT), '$.revision') AS revision,
        julianday(json_extract(CAST(result AS TEXT), '$.finished_at')) AS finished_at
    FROM numbered JOIN results USING (number) WHERE number NOT IN failures;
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


class RowCounts(NamedTuple):
    """The state of this run's valid rows."""

    left: int
    """Rows that have no result."""
    duplicates: int
    """Those of `left` that need no request of their own."""
    failed: int


class Backlog(NamedTuple):
    """The rows that are still to be sent, and the number and bytes of their requests."""

    rows: int
    requests: int
    size: int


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
            (
                *(position, item.line, item.fingerprint, item.shared_fingerprint),
                *(custom_id_text(item.custom_id), item.model, len(item.request)),
            )
            for position, item in enumerate(items)
            if item.failure is None
        )
        with self._db:
            self._db.executemany("INSERT INTO given VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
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
            self._db.execute(
                "INSERT INTO duplicates SELECT position, first FROM ("
                " SELECT position, row_number() OVER same AS n,"
                " first_value(fingerprint) OVER same AS first FROM given WHERE shared IS NOT NULL"
                " WINDOW same AS (PARTITION BY shared ORDER BY position)) WHERE n > 1"
                " ORDER BY position"
            )

    def repeat(self) -> RepeatedIds | None:
        """Find rows that have the same id as an earlier row."""
        found = self._db.execute(
            "SELECT (SELECT count(*) FROM repeats), label, first_line, line"
            " FROM repeats JOIN given USING (position) ORDER BY position LIMIT 1"
        ).fetchone()
        return found and RepeatedIds(*found)

    def counts(self) -> RowCounts:
        [counts] = self._db.execute(
            "SELECT total(results.number IS NULL), total(results.number IS NULL AND is_duplicate),"
            " total(failures.number IS NOT NULL)"
            " FROM numbered LEFT JOIN results USING (number) LEFT JOIN failures USING (number)"
        )
        return RowCounts(*map(int, counts))

    def backlog(self) -> Backlog:
        [counts] = self._db.execute(
            "SELECT count(*), total(NOT is_duplicate), total(size * (NOT is_duplicate))"
            " FROM numbered WHERE number IS NULL AND coalesce(model, 0) IN served"
        )
        return Backlog(*map(int, counts))

    @contextmanager
    def only_sample(self, count: int) -> Iterator[int]:
        """Within the block, only `count` rows are unsent. Yields the bytes of their requests.

        They are spread evenly over the models, the sizes of request and the file.
        """
        with self._db:
            self._db.execute(
                "INSERT INTO sample SELECT position FROM ("
                " SELECT position, row_number() OVER (ORDER BY model, size, position) AS n"
                " FROM unsent) WHERE (n * ?1 + ?2 / 2) % ?2 < ?1",
                (count, max(self.backlog().requests, 1)),
            )
        try:
            [(size,)] = self._db.execute("SELECT total(size) FROM given WHERE position IN sample")
            yield int(size)
        finally:
            with self._db:
                self._db.execute("DELETE FROM sample")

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

    def follow_models(self, fingerprints: Mapping[str | None, str | None]) -> int:
        """Record each model's fingerprint, and discard all answers if one has changed.

        That includes other tables' rows, whose models are not known. Returns how many there were.
        """
        given = [(model or 0, its) for model, its in fingerprints.items() if its]
        stored = dict(self._db.execute("SELECT * FROM fingerprints"))
        asked = {model or 0 for (model,) in self._db.execute("SELECT DISTINCT model FROM given")}
        with self._db:
            current = [(model, its) for model, its in given if model in asked]
            self._db.executemany("REPLACE INTO fingerprints VALUES (?, ?)", current)
            if all(stored.get(model, its) == its for model, its in current):
                return 0
            self._db.execute("DELETE FROM sent WHERE number IN (SELECT number FROM results)")
            self._db.execute("DELETE FROM failures")
            return self._db.execute("DELETE FROM results").rowcount

    def results(self) -> Iterator[tuple[int | None, bytes | None, bool]]:
        """Each valid row's number, its result and whether it is a duplicate, in input order."""
        return self._db.execute(
            "SELECT number, result, is_duplicate FROM numbered LEFT JOIN results USING (number)"
            " ORDER BY position"
        )

    def reject(self, number: int) -> None:
        """Count a success as a failure, as of the next `commit`."""
        self._db.execute("INSERT OR IGNORE INTO failures VALUES (?)", (number,))

    def commit(self) -> None:
        self._db.commit()

    def own_stack(self) -> str | None:
        """The URL of the local stack that the latest run used, if it got that far."""
        return next((url for (url,) in self._db.execute("SELECT url FROM own_stack")), None)

    def record_own_stack(self, url: str | None) -> None:
        with self._db:
            self._db.execute("DELETE FROM own_stack")
            self._db.execute("INSERT INTO own_stack SELECT ?1 WHERE ?1 IS NOT NULL", (url,))

    def wrote(self, stamp: str) -> bool:
        """Whether this job wrote the output file that has this stamp."""
        return bool(self._db.execute("SELECT 1 FROM output WHERE stamp = ?", (stamp,)).fetchall())

    def record_output(self, stamp: str) -> None:
        with self._db:
            self._db.execute("DELETE FROM output")
            self._db.execute("INSERT INTO output VALUES (?)", (stamp,))
