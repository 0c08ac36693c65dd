"""Find this user's running `dev` stacks by the settings file that they were started with."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def folders_started_with(config: Path) -> list[Path]:
    """The data folders of the matching stacks that are ready.

    They are found from live processes, so there is no registry to go stale.
    """
    found = set()
    for folder in _folders_in_use():
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            if config.samefile(json.loads((folder / "dev.json").read_bytes())["config"]):
                found.add(folder)
    return sorted(found)


def _folders_in_use() -> Iterator[Path]:
    """Each stack has a cleanup process, whose last argument is the stack's run.json."""
    for process in psutil.process_iter(["uids", "cmdline"]):
        uids, words = process.info["uids"], process.info["cmdline"]
        if uids and uids.real == os.getuid() and words and words[-1].endswith("/state/run.json"):
            yield Path(words[-1]).parent.parent
