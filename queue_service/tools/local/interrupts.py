"""Handle SIGINT, SIGTERM and SIGHUP without interrupting a shutdown."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Coroutine, Iterator
from typing import Any

from queue_service.tools.local import StackError
from queue_service.tools.local.children import POLL_SECONDS


class Interrupts:
    """Records stop signals. The first sets `stopping`, and a second sets `hurried`."""

    def __init__(self) -> None:
        # Plain flags, since a signal handler that takes a lock can deadlock.
        self.stopping = False
        self.signalled = False
        self.hurried = False

    @contextlib.contextmanager
    def caught(self, *, raising: bool = False) -> Iterator[None]:
        """Catch the signals. With `raising`, the first also raises KeyboardInterrupt."""

        def handle(*_: object) -> None:
            self.hurried = self.stopping
            self.stopping = self.signalled = True
            if raising and not self.hurried:
                raise KeyboardInterrupt

        previous = {number: signal.signal(number, handle) for number in _signals()}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def run(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` until it finishes or a stop is requested."""
        try:
            asyncio.run(self._run(work))
        except (ExceptionGroup, OSError) as error:
            if isinstance(cause := _first(error), StackError | OSError):
                raise StackError(str(cause)) from None
            raise

    async def _run(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        while not task.done():
            await asyncio.wait([task], timeout=POLL_SECONDS)
            if self.stopping:
                task.cancel()
        if not task.cancelled():
            task.result()


def _signals() -> list[signal.Signals]:
    if threading.current_thread() is not threading.main_thread():
        return []
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
