"""The status of a request, as the API, webhooks and the results topic give it."""

from datetime import datetime
from typing import Any, Literal

import orjson
from pydantic import BaseModel, ConfigDict, Field

State = Literal["pending", "queued", "running", "succeeded", "failed", "cancelled", "expired"]
EndState = Literal["succeeded", "failed", "cancelled", "expired"]
END_STATES: tuple[EndState, ...] = ("succeeded", "failed", "cancelled", "expired")


class Reply(BaseModel):
    """Keeps fields that it doesn't know, so that an older client reads a newer service."""

    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)


class Failure(Reply):
    code: str
    message: str


class Status(Reply):
    id: str
    status: State
    tenant: str | None = None
    model: str | None = None
    revision: str | None = None
    custom_id: str | None = None
    batch_id: str | None = None
    retry_of: str | None = None
    fingerprint: str | None = None
    metadata: dict[str, Any] = Field(default_factory=dict)
    priority: int | None = None
    position: int | None = None
    eta_seconds: float | None = None
    paused: bool = False
    attempts: int = 0
    created_at: datetime | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None
    text: str | None = None
    finish_reason: str | None = None
    usage: dict[str, Any] | None = None
    response: dict[str, Any] | None = None
    error: Failure | None = None

    @property
    def ended(self) -> bool:
        """Whether this is an end state, which never changes."""
        return self.status in END_STATES


_BLANK = dict.fromkeys(Status.model_fields) | {"paused": False, "attempts": 0}


def status_document(**fields: Any) -> dict[str, Any]:
    """A status as plain JSON with every key, without the cost of a model."""
    return {**_BLANK, "metadata": {}, **fields}


def timestamp(moment: datetime | None) -> str | None:
    """A UTC time as the service writes it."""
    if moment is None:
        return None
    # A third of the time of `isoformat`. A whole second has no fraction here.
    whole, _, fraction = orjson.dumps(moment).decode()[1:-7].partition(".")
    return f"{whole}.{fraction[:3] or '000'}Z"
