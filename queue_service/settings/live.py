"""Follow a settings file while a process runs."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from queue_service.base.threads import in_daemon_thread
from queue_service.base.yaml_files import MAX_FILE_BYTES
from queue_service.settings.loading import SettingsError
from queue_service.settings.service import Settings

NEED_RESTART = ("kafka", "postgres", "ray", "auth", "cors", "workers", "files", "logs", "traces")
POLL_SECONDS = 1
_RETRY_SECONDS = 10
"""A faulty file is tried again this often, since the fault may be in a folder that it names."""

Load = Callable[[Callable[[Path], None]], Settings]
"""Loads the settings, and passes each file that it reads to its argument."""


class LiveSettings:
    """The settings that hold now. They never change unless they were made by `following`."""

    def __init__(self, settings: Settings) -> None:
        self.current = settings
        self.problem: str | None = None
        """Why the file and the settings that hold differ."""
        self._first = settings
        self._load: Load | None = None
        self._contents: dict[Path, bytes | None] = {}

    @classmethod
    def following(cls, load: Load) -> "LiveSettings":
        contents: dict[Path, bytes | None] = {}
        live = cls(load(lambda path: contents.update(_read([path]))))
        live._load, live._contents = load, contents
        return live

    async def follow(self, on_change: Callable[[], None]) -> NoReturn:
        """Apply each change of the files. Call back whenever `current` or `problem` changes."""
        seen, tried_at = self._contents, time.monotonic()
        while True:
            await asyncio.sleep(POLL_SECONDS)
            before, seen = seen, await in_daemon_thread(lambda: _read(self._contents))
            is_due = self.problem and time.monotonic() > tried_at + _RETRY_SECONDS
            # A file that is being written may be valid so far, and lack its last limits.
            if seen == before and (seen != self._contents or is_due):
                was = self.current, self.problem
                await in_daemon_thread(self._reload)
                tried_at = time.monotonic()
                if was != (self.current, self.problem):
                    on_change()

    def _reload(self) -> None:
        assert self._load
        contents: dict[Path, bytes | None] = {}
        try:
            new = self._load(lambda path: contents.update(_read([path])))
            if empty := [path for path, data in contents.items() if not (data or b"").strip()]:
                raise SettingsError(f"{empty[0]} is empty.")
        except Exception as error:  # Whatever the file causes, it must not end the process.
            self.problem = f"The earlier settings still hold. {_describe(error)}"
            return
        finally:
            self._contents = contents
        kept = {name: getattr(self.current, name) for name in NEED_RESTART}
        self.current, self.problem = new.model_copy(update=kept), None
        if names := [n for n in NEED_RESTART if getattr(new, n) != getattr(self._first, n)]:
            listed = ", ".join(f"`{name}`" for name in names)
            self.problem = f"The change to {listed} needs a restart. Any other change holds."


def _describe(error: Exception) -> str:
    if isinstance(error, SettingsError):
        return " ".join(str(error).split())
    # Any other message may quote a secret.
    return f"Loading raised {type(error).__name__}. `queue-service doctor` shows where."


def _read(paths: Iterable[Path]) -> dict[Path, bytes | None]:
    """Contents are compared, since a ConfigMap swaps a link and its files' times say little."""
    contents: dict[Path, bytes | None] = dict.fromkeys(paths)
    for path in contents:
        with suppress(OSError):
            if path.is_file():  # A pipe can be read only once.
                with path.open("rb") as file:
                    contents[path] = file.read(MAX_FILE_BYTES + 1)
    return contents
