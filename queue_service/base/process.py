"""Python's collector of cycles, as a process that serves wants it."""

import gc
import resource
from contextlib import suppress


def allow_open_files(wanted: int) -> int:
    """Raise this process's limit as far as the system lets it, and return how many of them fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft == resource.RLIM_INFINITY or soft >= allowed:
        return allowed
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


_YOUNG_OBJECTS = 20_000


def calm() -> None:
    """Call it once the imports are done.

    By default a group of requests sets off dozens of collections, and some of them walk through all
    that the libraries have made. Requests make few cycles, so counting references frees them.
    """
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
