"""The whole service on one machine: real Kafka, Postgres and Ray, started and kept by `dev`."""

import contextlib
import sys


class StackError(RuntimeError):
    """The local stack can't run. The message says why, and what to do."""


def say(message: str) -> None:
    """Show progress on stderr, which leaves stdout to the command's answer."""
    # A closed terminal must not get in the way of the stop that it asks for.
    with contextlib.suppress(OSError):
        sys.stderr.write(f"{message}\n")
        sys.stderr.flush()
