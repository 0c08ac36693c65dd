"""Where a table's journal is kept if the caller names no place.

A table has no name, so its journal is named after the service and the template. It is then found
again after a restart, and its answers serve any table that has some of the same rows.
"""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from queue_service.sdk.jobs.journal_file import is_held

UNUSED_DAYS = 30


def default_journal(identity: Any) -> Path:
    """The journal for this JSON value. Others that have long been unused are deleted."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "queue-service" / "journals"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    name = hashlib.sha256(orjson.dumps(identity, default=str, option=orjson.OPT_NON_STR_KEYS))
    journal = folder / f"{name.hexdigest()[:24]}.journal"
    for other in set(folder.glob("*.journal")) - {journal}:
        with suppress(OSError):
            if other.stat().st_mtime < time.time() - UNUSED_DAYS * 86_400 and not is_held(other):
                other.unlink()
    return journal
