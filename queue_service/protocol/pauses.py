"""Pauses, as the API gives them."""

from datetime import datetime

from queue_service.base import wording
from queue_service.protocol.status import Reply


class Pause(Reply):
    """Holds the work that matches all of its names. None matches any."""

    tenant: str | None
    model: str | None
    source: str | None
    batch: str | None
    by_admin: bool
    created_at: datetime
    unfinished: int
    """How many unfinished requests it covers. A plain key is told only of its tenant's."""

    @property
    def subject(self) -> str:
        names = {"model": self.model, "source": self.source, "batch": self.batch}
        parts = [f"{kind} {wording.quoted(name)}" for kind, name in names.items() if name]
        whose = f"tenant {wording.quoted(self.tenant)}" if self.tenant else "every tenant"
        return f"{', '.join(parts) or 'all work'} of {whose}"


class Resumption(Reply):
    lifted: list[Pause]
    still_paused: list[Pause]
    """The other pauses that hold some or all of the same work."""
    message: str
