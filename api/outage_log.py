"""Log an error that every call meets during an outage, without a line for each call."""

import time

import structlog

_INTERVAL_SECONDS = 10
_MAX_CAUSES = 10

log = structlog.get_logger()


class OutageLog:
    """Logs each cause of one event at most once in an interval."""

    def __init__(self, event: str) -> None:
        self._event = event
        self._causes: set[str] = set()
        self._until = 0.0

    def warning(self, error: Exception, *, with_traceback: bool = False) -> None:
        if (now := time.monotonic()) >= self._until:
            self._causes, self._until = set(), now + _INTERVAL_SECONDS
        if (cause := str(error)) not in self._causes and len(self._causes) < _MAX_CAUSES:
            self._causes.add(cause)
            log.warning(self._event, cause=cause, exc_info=error if with_traceback else None)
