"""The progress bar of `map`."""

import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from queue_service.protocol.status import Status


@contextmanager
def progress_bar(prompts: object, shown: bool | None) -> Iterator[Callable[[Status], Status]]:
    """Yield a function that counts a result and returns it. By default only a terminal shows it."""
    if not (sys.stderr and sys.stderr.isatty() if shown is None else shown):
        yield lambda status: status
        return
    # Imported here, because it would double the SDK's import time.
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[failed]} failed"),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        redirect_stdout=sys.stdout.isatty(),
    )
    task = bar.add_task("", total=operator.length_hint(prompts) or None, failed=0)
    failed = 0

    def count(status: Status) -> Status:
        nonlocal failed
        failed += status.status != "succeeded"
        bar.update(task, advance=1, failed=failed)
        return status

    with bar:
        yield count
