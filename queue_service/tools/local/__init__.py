"""The whole service on one machine: `dev` runs real Kafka, Postgres and Ray. Start at stack.py."""

import contextlib
import sys


class StackError(RuntimeError):
    """The local stack can't run. The message says why, and what to do."""


def say(message: str) -> None:
    """Print progress to stderr, leaving stdout for the command's result."""
    # Closing the terminal triggers a shutdown, which a failed write must not interrupt.
    with contextlib.suppress(OSError):
        sys.stderr.write(f"{message}\n")
        sys.stderr.flush()
