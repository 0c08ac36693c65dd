"""A job's progress display."""

import datetime
import sys
import time
from collections.abc import Iterable, Iterator
from types import TracebackType
from typing import Self, TypeVar

from rich import progress
from rich.console import Console
from rich.text import Text

from queue_service.base import wording

T = TypeVar("T")

LINE_SECONDS = 10.0
_COUNT_EVERY = 1000


class Progress:
    """Shows progress on stderr: a bar on a terminal, and otherwise a line every few seconds."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        self._has_bar = sys.stderr.isatty() and console.is_interactive
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.fields[figures]}"),
            console=console,
            transient=True,
            expand=True,
            redirect_stdout=False,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("", total=None, figures="")
        self._line_at = time.monotonic()
        self._wait_reason = ""

    def __enter__(self) -> Self:
        if self._has_bar:
            self._bar.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        if self._has_bar:
            self._bar.stop()

    def say(self, message: str) -> None:
        if self._has_bar:
            self._bar.console.print(Text(wording.printable(message)), soft_wrap=True)
        else:
            print(wording.printable(message), file=sys.stderr, flush=True)

    def report_wait(self, reason: str) -> None:
        """Print why the job is waiting, once each time the reason changes."""
        if reason and reason != self._wait_reason:
            self.say(reason)
        self._wait_reason = reason

    def show(self, step: str, done: int, total: int | None, details: str = "") -> None:
        figures = f"{done:,} rows" if total is None else f"{done:,}/{total:,} rows"
        self._bar.update(
            self._task, description=step, completed=done, total=total, figures=figures + details
        )
        if not self._has_bar and time.monotonic() >= self._line_at + LINE_SECONDS:
            self._line_at = time.monotonic()
            self.say(f"{step}: {figures}{details}")

    def running(self, done: int, total: int, failed: int, rate: float, eta: float | None) -> None:
        left = "unknown" if eta is None else datetime.timedelta(seconds=round(eta))
        self.show("Running", done, total, f", {rate:,.0f} tokens/s, {failed:,} failed, ETA {left}")

    def counting(self, step: str, items: Iterable[T], total: int | None) -> Iterator[T]:
        for done, thing in enumerate(items):
            if done % _COUNT_EVERY == 0:
                self.show(step, done, total)
            yield thing
