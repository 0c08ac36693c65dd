"""Space out intake's periodic checks while no records arrive."""

import math
import time

MAX_IDLE_SECONDS = 5
_IDLE_SHARE = 0.5


class Pace:
    """Tells when a check is due: always while active, and less often the longer nothing happens."""

    def __init__(self) -> None:
        self._active_at = time.monotonic()
        self._checked_at = -math.inf

    def mark_active(self) -> None:
        self._active_at = time.monotonic()

    def is_due(self) -> bool:
        """Whether to check now. A True counts as a check."""
        now = time.monotonic()
        interval = min(_IDLE_SHARE * (self._checked_at - self._active_at), MAX_IDLE_SECONDS)
        if is_due := now - self._checked_at >= interval:
            self._checked_at = now
        return is_due
