"""A job's progress display, for a terminal, a log or a notebook."""

import datetime
import html
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

from rich import progress
from rich.console import Console
from rich.text import Text

from queue_service.base import wording

T = TypeVar("T")

LINE_SECONDS = 10.0
_FRAME_SECONDS = 0.25
_COUNT_EVERY = 1000


class Progress:
    """Takes a job's messages and counts, and shows none. A bar is visible only within `with`."""

    def __init__(self, check: Callable[[], None] = lambda: None) -> None:
        """`check` is called often, even during an outage. It can stop the job by raising."""
        self._check = check
        self._wait_reason = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def say(self, message: str) -> None:
        pass

    def report_wait(self, reason: str) -> None:
        """Print why the job is waiting, once each time the reason changes."""
        if reason and reason != self._wait_reason:
            self.say(reason)
        self._wait_reason = reason
        self._check()

    def show(self, step: str, done: int, total: int | None, details: str = "") -> None:
        figures = f"{done:,} rows" if total is None else f"{done:,}/{total:,} rows"
        self._draw(step, done, total, figures + details)
        self._check()

    def running(
        self, step: str, done: int, total: int, failed: int, rate: float, eta: float | None
    ) -> None:
        left = "unknown" if eta is None else datetime.timedelta(seconds=round(eta))
        self.show(step, done, total, f", {rate:,.0f} tokens/s, {failed:,} failed, ETA {left}")

    def counting(self, step: str, items: Iterable[T], total: int | None) -> Iterator[T]:
        for done, thing in enumerate(items):
            if done % _COUNT_EVERY == 0:
                self.show(step, done, total)
            yield thing

    def _draw(self, step: str, done: int, total: int | None, figures: str) -> None:
        pass


class _LogProgress(Progress):
    """A line on stderr every few seconds."""

    def __enter__(self) -> Self:
        self._line_at = time.monotonic()
        return self

    def say(self, message: str) -> None:
        print(wording.printable(message), file=sys.stderr, flush=True)

    def _draw(self, step: str, done: int, total: int | None, figures: str) -> None:
        if time.monotonic() >= self._line_at + LINE_SECONDS:
            self._line_at = time.monotonic()
            self.say(f"{step}: {figures}")


class _TerminalProgress(Progress):
    """A bar on stderr, with the messages above it."""

    def __init__(self, check: Callable[[], None], console: Console) -> None:
        super().__init__(check)
        self._console = console

    def __enter__(self) -> Self:
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.fields[figures]}"),
            console=self._console,
            transient=True,
            expand=True,
            redirect_stdout=False,
            refresh_per_second=1 / _FRAME_SECONDS,
        )
        self._task = self._bar.add_task("", total=None, figures="")
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def say(self, message: str) -> None:
        self._console.print(Text(wording.printable(message)), soft_wrap=True)

    def _draw(self, step: str, done: int, total: int | None, figures: str) -> None:
        self._bar.update(self._task, description=step, completed=done, total=total, figures=figures)


class _NotebookProgress(Progress):
    """One output of the cell, which is redrawn in place. It is plain HTML, and needs no widgets."""

    def __init__(self, check: Callable[[], None]) -> None:
        super().__init__(check)
        self._messages: list[str] = []
        self._bar: tuple[str, str] = ("", "")
        self._step, self._drawn_at = "", 0.0
        self._display = sys.modules["IPython.display"].display(
            self._bundle(), raw=True, display_id=True
        )

    def __exit__(self, *_: object) -> None:
        self._bar = ("", "")
        self._update()

    def say(self, message: str) -> None:
        self._messages.append(wording.printable(message))
        self._update()

    def _draw(self, step: str, done: int, total: int | None, figures: str) -> None:
        value = f' value="{done}" max="{total}"' if total else ""
        self._bar = (f"<progress{value}></progress> ", f"{step}: {figures}")
        if step != self._step or time.monotonic() >= self._drawn_at + _FRAME_SECONDS:
            self._step = step
            self._update()

    def _update(self) -> None:
        self._drawn_at = time.monotonic()
        self._display.update(self._bundle(), raw=True)

    def _bundle(self) -> dict[str, Any]:
        element, label = self._bar
        said = "".join(f"{message}\n" for message in self._messages)
        content = f"{html.escape(said)}{element}{html.escape(label)}"
        return {
            "text/plain": said + label,
            "text/html": f'<pre style="white-space: pre-wrap">{content}</pre>',
        }


def visible_progress(check: Callable[[], None] = lambda: None) -> Progress:
    """The display that suits the place where the program runs."""
    if "IPython.display" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel"):
        return _NotebookProgress(check)
    console = Console(stderr=True)
    if sys.stderr and sys.stderr.isatty() and console.is_interactive:
        return _TerminalProgress(check, console)
    return _LogProgress(check)
