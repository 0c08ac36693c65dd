"""The journal as a file: its format, its lock, and copies of it for reading during a run."""

import shutil
import sqlite3
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from queue_service.sdk.jobs.errors import JobError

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

# Earlier releases ignore these tables, so they need no new version.
_ADDED_TABLES = """
CREATE TABLE IF NOT EXISTS own_stack (url TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS fingerprints (model PRIMARY KEY, fingerprint TEXT NOT NULL);
"""
_LOCK = "PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE;"
_WAL_HEADER_BYTES = 32

# Closing any descriptor of a file releases all of the process's locks on it. So a descriptor of a
# journal that another thread holds goes on that thread's stack, and is closed after the journal.
_holders: dict[Path, ExitStack] = {}
_holders_lock = threading.Lock()


class JournalBusyError(JobError):
    """Another run holds the journal."""


@contextmanager
def open_journal(path: Path) -> Iterator[sqlite3.Connection]:
    """Open and lock the journal. The operating system releases the lock if the process dies."""
    try:
        with _held(path):
            if not path.exists():
                path.touch(mode=0o600)
            with closing(sqlite3.connect(path, timeout=0.2)) as database:
                _prepare(database, path)
                yield database
    except sqlite3.DatabaseError as error:
        raise (_busy(path) if _is_busy(error) else JobError(_explain(error, path))) from None


@contextmanager
def journal_copy(path: Path) -> Iterator[Path]:
    """Yield a temporary copy of the journal. It takes no lock, so a run may be writing meanwhile.

    The write-ahead log is copied last, so it has every page that changed during the first copy,
    unless the log has started over.
    """
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, path.name)
        while True:
            generation = _generation(path)
            _copy_keeping_lock(path, copy)
            _wal(copy).unlink(missing_ok=True)
            with suppress(FileNotFoundError):
                shutil.copyfile(_wal(path), _wal(copy))
            if _generation(path) == generation:
                break
        yield copy


def is_held(path: Path) -> bool:
    """Whether a run holds the journal."""
    try:
        with closing(sqlite3.connect(path, timeout=0)) as database:
            database.executescript(_LOCK)
    except sqlite3.DatabaseError as error:
        return _is_busy(error)
    return False


@contextmanager
def _held(path: Path) -> Iterator[None]:
    real = path.resolve()
    with _holders_lock:
        if real in _holders:
            raise _busy(path)
        _holders[real] = ExitStack()
    try:
        yield
    finally:
        with _holders_lock:
            _holders.pop(real).close()


def _copy_keeping_lock(path: Path, copy: Path) -> None:
    with _holders_lock, ExitStack() as own, copy.open("wb") as target:
        source = _holders.get(path.resolve(), own).enter_context(path.open("rb"))
        shutil.copyfileobj(source, target)


def _wal(path: Path) -> Path:
    return Path(f"{path.resolve()}-wal")


def _generation(path: Path) -> bytes | int:
    """A value that changes whenever the write-ahead log starts over, appears or goes."""
    with suppress(FileNotFoundError), _wal(path).open("rb") as log:
        if header := log.read(_WAL_HEADER_BYTES):
            return header
    return path.stat().st_mtime_ns


def _is_busy(error: sqlite3.DatabaseError) -> bool:
    return str(getattr(error, "sqlite_errorname", "")).startswith("SQLITE_BUSY")


def _busy(path: Path) -> JournalBusyError:
    return JournalBusyError(
        f"Another run holds {path}. Wait for it, stop it, or choose another -o. "
        "To see its answers so far, add --partial."
    )


def _prepare(database: sqlite3.Connection, path: Path) -> None:
    database.executescript(_LOCK)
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
    database.executescript(_ADDED_TABLES)


def _explain(error: sqlite3.DatabaseError, path: Path) -> str:
    name = getattr(error, "sqlite_errorname", "")
    if name == "SQLITE_NOTADB":
        return _not_a_journal(path)
    if name.startswith("SQLITE_CORRUPT"):
        return f"{path} is damaged. Delete it to start over."
    if name == "SQLITE_FULL":
        return f"The disk of {path}, or of TMPDIR, is full. Free some space and run this again."
    return f"Can't use the journal {path}: {error}."


def _not_a_journal(path: Path) -> str:
    return f"The job's journal goes in {path}, but that is another file. Move it, or change -o."
