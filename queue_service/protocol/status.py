"""A request's status, as it appears in the API, in webhooks and on the results topic."""

from datetime import datetime
from typing import Any, Literal

import orjson
from pydantic import BaseModel, ConfigDict, Field

State = Literal["pending", "queued", "running", "succeeded", "failed", "cancelled", "expired"]
EndState = Literal["succeeded", "failed", "cancelled", "expired"]
SIMULATED = "simulated"
"""The revision of made-up answers, and the fingerprint of a model that gives them."""

END_STATES: tuple[EndState, ...] = ("succeeded", "failed", "cancelled", "expired")


class Reply(BaseModel):
    """The base of API replies.

    It keeps unknown fields, so an old client can read a newer service.
    """

    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)


class Failure(Reply):
    """Why a request did not succeed."""

    code: str
    message: str


class Status(Reply):
    """A request's state, and its answer once it has succeeded."""

    id: str
    status: State = Field(description="`pending` means that it is not in the ledger yet.")
    tenant: str | None = None
    model: str | None = None
    revision: str | None = Field(
        None, description="The revision of the model's weights that answered."
    )
    custom_id: str | None = None
    batch_id: str | None = None
    retry_of: str | None = Field(None, description="The id of the request that this one retries.")
    fingerprint: str | None = Field(None, description="A hash of what was submitted.")
    metadata: dict[str, Any] = Field(default_factory=dict)
    priority: int | None = None
    position: int | None = Field(
        None, description="Its estimated position while queued. 1 is next."
    )
    eta_seconds: float | None = Field(
        None, description="The estimated seconds until it starts, while queued."
    )
    paused: bool = Field(False, description="Whether a pause or a spent budget holds it.")
    paused_reason: str | None = Field(None, description="What holds it, and until when.")
    attempts: int = Field(0, description="How many times it has been started.")
    created_at: datetime | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None
    text: str | None = Field(None, description="The text of the answer's first choice.")
    finish_reason: str | None = None
    usage: dict[str, Any] | None = Field(None, description="The answer's token counts.")
    response: dict[str, Any] | None = Field(
        None, description="The full answer, in OpenAI's format."
    )
    error: Failure | None = None

    @property
    def ended(self) -> bool:
        """Whether this is an end state, which never changes."""
        return self.status in END_STATES


_BLANK = dict.fromkeys(Status.model_fields) | {"paused": False, "attempts": 0}


def status_document(**fields: Any) -> dict[str, Any]:
    """A status as a dict with every key, which is much cheaper to build than a `Status`."""
    return {**_BLANK, "metadata": {}, **fields}


def timestamp(moment: datetime | None) -> str | None:
    """Format a UTC time as ISO 8601 with milliseconds."""
    if moment is None:
        return None
    # orjson takes a third of the time of `isoformat`. It omits the fraction of a whole second.
    whole, _, fraction = orjson.dumps(moment).decode()[1:-7].partition(".")
    return f"{whole}.{fraction[:3] or '000'}Z"
