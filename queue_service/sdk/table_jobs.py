"""Table jobs, with which a caller estimates, runs and inspects the requests for a table's rows."""

import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar, cast

from queue_service.base.threads import in_daemon_thread
from queue_service.sdk.calls import RetryingCaller
from queue_service.sdk.jobs.summary import Estimate, JobSummary

T = TypeVar("T")


class _HasColumns(Protocol):
    @property
    def columns(self) -> Any: ...


TableT = TypeVar("TableT", bound=_HasColumns)


class _Prepared(Generic[TableT]):
    """A table, its template and its journal."""

    summary: JobSummary | None = None
    """The counts, tokens, cost and time of the latest `run` or `partial`."""

    def __init__(self, service: RetryingCaller, table: TableT, options: dict[str, Any]) -> None:
        # Imported here, because it would triple the SDK's import time.
        from queue_service.sdk.frames.job import FrameJob

        self._job = FrameJob(service, table, **options)

    @property
    def journal(self) -> Path:
        """The file that holds the answers so far."""
        return self._job.journal

    def _table(self, result: tuple[Any, JobSummary]) -> TableT:
        table, self.summary = result
        return cast(TableT, table)


class TableJob(_Prepared[TableT]):
    """One request for each row of a table. `Client.job` makes it, and sends nothing."""

    def run(self, timeout: float | None = None) -> TableT:
        """Run the rows that have no answer yet, and return the table with the answers' columns."""
        return self._table(self._job.run(timeout, threading.Event()))

    def estimate(self) -> Estimate:
        """Check every row, and run a small sample, whose answers count in `run`."""
        return self._job.estimate(threading.Event())

    def partial(self) -> TableT:
        """Return only the rows that have finished. A run may be going on, in any process."""
        return self._table(self._job.partial(threading.Event()))


class AsyncTableJob(_Prepared[TableT]):
    """The asyncio version of `TableJob`, which documents the methods."""

    async def run(self, timeout: float | None = None) -> TableT:
        return self._table(await _in_thread(functools.partial(self._job.run, timeout)))

    async def estimate(self) -> Estimate:
        return await _in_thread(self._job.estimate)

    async def partial(self) -> TableT:
        return self._table(await _in_thread(self._job.partial))


async def _in_thread(step: Callable[[threading.Event], T]) -> T:
    """A job renders templates and writes its journal, which would block the event loop."""
    stop = threading.Event()
    try:
        return await in_daemon_thread(lambda: step(stop))
    finally:
        stop.set()
