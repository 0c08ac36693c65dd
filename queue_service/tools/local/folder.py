"""The data folder of a local stack, and the user's cache of downloads."""

import contextlib
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import platformdirs

from queue_service.tools.local import StackError

DEFAULT_FOLDER = Path(".queue-service")
MAX_LOG_BYTES = 16 << 20


class FolderInUseError(StackError):
    """Another stack has locked the data folder."""


def cache_folder() -> Path:
    return platformdirs.user_cache_path("queue-service")


def write_private(path: Path, text: str, *, durable: bool = False) -> None:
    """Atomically replace a file with one that only this user can read."""
    temp = path.with_name(f".{path.name}.new")
    temp.unlink(missing_ok=True)
    with os.fdopen(os.open(temp, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(text.encode())
        if durable:
            file.flush()
            os.fsync(file.fileno())
    temp.replace(path)


class DataFolder:
    """The folder where a local stack keeps its data, logs and secrets."""

    def __init__(self, path: Path | None) -> None:
        self.path = (path or DEFAULT_FOLDER).expanduser().resolve()
        self.ready_file = self.path / "dev.json"

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Hold the folder's lock, which the operating system releases if the process dies."""
        lock = self._lock()
        try:
            self._create()
            lock.acquire(timeout=0.2)  # Another process may be briefly testing the lock.
        except filelock.Timeout:
            raise FolderInUseError(self._describe_holder()) from None
        except OSError as error:
            raise StackError(
                f"Can't keep data in {self.path}: {error.strerror}. Choose another --data-dir."
            ) from None
        try:
            self.ready_file.unlink(missing_ok=True)
            yield
        finally:
            lock.release()

    def is_held(self) -> bool:
        try:
            with self._lock().acquire(blocking=False):
                return False
        except filelock.Timeout:
            return True

    def read_ready_file(self) -> dict[str, Any] | None:
        try:
            return dict(json.loads(self.ready_file.read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def subfolder(self, name: str) -> Path:
        """Return a subfolder that other users can't enter, since logs and data contain prompts."""
        path = self.path / name
        path.mkdir(mode=0o700, exist_ok=True)
        return path

    def log(self, name: str) -> Path:
        return self.subfolder("logs") / f"{name}.log"

    def rotate_log(self, name: str) -> None:
        log = self.log(name)
        if log.exists() and log.stat().st_size > MAX_LOG_BYTES:
            log.replace(log.with_suffix(".log.1"))

    def secret(self, name: str) -> str:
        """Return a random secret, generated on first use and then kept in the folder."""
        path = self.subfolder("state") / name
        if not path.exists():
            write_private(path, secrets.token_hex(24), durable=True)
        return path.read_text()

    def _lock(self) -> filelock.BaseFileLock:
        return filelock.FileLock(self.path / "dev.lock", mode=0o600)

    def _create(self) -> None:
        if not self.path.is_dir():
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / ".gitignore").write_text("*\n")

    def _describe_holder(self) -> str:
        ready = self.read_ready_file()
        where = f" at {ready.get('url')}" if ready else ""
        return (
            f"Another `queue-service dev` is already running on {self.path}{where}. "
            "Use that one, stop it, or choose another --data-dir."
        )
