"""Tune a server process: its limit on open files, and its garbage collector."""

import gc
import resource
from contextlib import suppress

_YOUNG_OBJECTS = 20_000


def allow_open_files(wanted: int) -> int:
    """Raise the limit on open files towards `wanted`, and return how many are now allowed."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft == resource.RLIM_INFINITY or soft >= allowed:
        return allowed
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def tune_gc() -> None:
    """Make garbage collection rarer and cheaper. Call it once the imports are done.

    By default a group of requests triggers dozens of collections, and some of them scan every
    object that the libraries have created. Requests create few cycles, so reference counting frees
    them.
    """
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
