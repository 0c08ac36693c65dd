"""Each connection holds a file, and most systems start a process with room for 1,024."""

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
