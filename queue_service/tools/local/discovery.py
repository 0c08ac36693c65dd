"""Find this user's running `dev`s by the settings file that they were given."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def folders_started_with(config: Path) -> list[Path]:
    """The data folders of those that are ready. Live processes tell, so no list can go stale."""
    found = set()
    for folder in _folders_in_use():
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            if config.samefile(json.loads((folder / "dev.json").read_bytes())["config"]):
                found.add(folder)
    return sorted(found)


def _folders_in_use() -> Iterator[Path]:
    """A stack's janitor lives as long as it does, and has the run's record as its last argument."""
    for process in psutil.process_iter(["uids", "cmdline"]):
        uids, words = process.info["uids"], process.info["cmdline"]
        if uids and uids.real == os.getuid() and words and words[-1].endswith("/state/run.json"):
            yield Path(words[-1]).parent.parent
