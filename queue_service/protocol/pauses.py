"""Pauses, as the API returns them."""

from datetime import datetime

from pydantic import Field

from queue_service.base import wording
from queue_service.protocol.status import Reply


class Pause(Reply):
    """A pause on the work that matches all of its fields. A null field matches anything."""

    tenant: str | None
    model: str | None
    source: str | None = Field(description="A Kafka topic that requests are read from.")
    batch: str | None
    by_admin: bool = Field(description="If true, only an admin key can resume it.")
    created_at: datetime
    unfinished: int = Field(
        description=(
            "The unfinished requests that it covers. A non-admin key sees only its tenant's count."
        )
    )

    @property
    def subject(self) -> str:
        names = {"model": self.model, "source": self.source, "batch": self.batch}
        parts = [f"{kind} {wording.quoted(name)}" for kind, name in names.items() if name]
        whose = f"tenant {wording.quoted(self.tenant)}" if self.tenant else "every tenant"
        return f"{', '.join(parts) or 'all work'} of {whose}"


class Resumption(Reply):
    """The result of a resume."""

    lifted: list[Pause] = Field(description="The pauses that were removed.")
    still_paused: list[Pause] = Field(description="Other pauses that hold some of the same work.")
    message: str
