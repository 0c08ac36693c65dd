"""The journal's file: SQLite, beside the output, and held by one run at a time."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from queue_service.tools.jobs.errors import JobError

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


def journal_path(output: Path) -> Path:
    """Beside the file itself, so that two names for one output share the lock."""
    target = output.resolve() if output.is_symlink() else output
    return target.with_name(f"{target.name}.journal")


@contextmanager
def open_journal(path: Path) -> Iterator[sqlite3.Connection]:
    """The lock is the system's, which frees it when its holder dies."""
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
        raise JobError(_foreign(path))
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
        return _foreign(path)
    if name.startswith("SQLITE_CORRUPT"):
        return f"{path} is damaged. Delete it to start over."
    if name == "SQLITE_FULL":
        return f"The disk of {path}, or of TMPDIR, is full. Make room and run this again."
    return f"Can't use the journal {path}: {error}."


def _foreign(path: Path) -> str:
    return f"{path} is where this job's journal goes, and is another file. Choose another -o."
