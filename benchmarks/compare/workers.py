"""A job queue's workers, each a process of its own as in production."""

import gc
import select
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from benchmarks.compare import servers

LOAD_SECONDS = 600
"""The longest that a caller waits for all of its results."""
ASK_SECONDS = 30

_START_SECONDS = 60


@contextmanager
def running(module: str, count: int, *arguments: object) -> Iterator[None]:
    """Run the module as a program `count` times, and wait until each has called `announce`."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    with ExitStack() as stack:
        started = [
            stack.enter_context(servers.running(command, stdout=subprocess.PIPE))
            for _ in range(count)
        ]
        for worker in started:
            has_spoken, _, _ = select.select([worker.stdout], [], [], _START_SECONDS)
            if not has_spoken or not worker.stdout.readline():
                raise SystemExit(f"A worker of {module} did not start.")
        yield
        for worker in started:
            worker.terminate()  # Together, since some take a second to end.


def announce() -> None:
    """Say that this worker is ready, and spare it most of the garbage collector's work."""
    gc.freeze()
    gc.set_threshold(50_000)
    print("ready", file=sys.__stdout__, flush=True)
