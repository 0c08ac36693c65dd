"""The question and the reply of `GET /v1/usage`."""

import re
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, AwareDatetime, BaseModel, BeforeValidator, Field

from queue_service import wording
from queue_service.api.schemas import as_parameters
from queue_service.envelope import Label
from queue_service.ledger.usage import PERIODS
from queue_service.validation import Document

MAX_GROUPS = 10_000

_GROUPINGS = ("tenant", "model", "batch", *PERIODS)


def _groupings(given: list[str]) -> list[str]:
    names = list(dict.fromkeys(name for text in given for name in text.split(",") if name))
    for name in names:
        if name not in _GROUPINGS:
            raise ValueError(wording.unknown("grouping", name, _GROUPINGS))
    if len(set(names) & set(PERIODS)) > 1:
        raise ValueError("takes only one of hour, day and month")
    return names


def _spelt_out(moment: str) -> str:
    """pydantic would take 20270104 as seconds since 1970."""
    if not re.match(r"\d{4}-\d\d-\d\d", moment):
        raise ValueError("must be a day or a time, such as 2027-01-04 or 2027-01-04T09:00:00Z")
    # The + of a zone, which a URL turns into a space unless it is escaped.
    moment = re.sub(r"(:\d\d(?:\.\d+)?) (\d\d:?\d\d)$", r"\1+\2", moment)
    return f"{moment}T00:00:00Z" if len(moment) == len("2027-01-04") else moment


def _in_utc(moment: datetime) -> datetime:
    if not 1970 <= moment.year < 9999:
        raise ValueError("is out of range")
    return moment.astimezone(UTC)


_Moment = Annotated[AwareDatetime, BeforeValidator(_spelt_out), AfterValidator(_in_utc)]


class UsageQuery(Document):
    key_kind: ClassVar[str] = "parameter"

    group_by: Annotated[list[str], AfterValidator(_groupings)] = Field(
        ["tenant", "model"],
        description="Any of tenant, model and batch, and one of hour, day and month (in UTC).",
    )
    since: _Moment | None = Field(
        None, description="30 days before `until` by default, or with `batch`, no limit."
    )
    until: _Moment | None = Field(None, description="Earlier than this. Now by default.")
    tenant: Label | None = Field(None, description="Another tenant's needs an admin key.")
    model: Label | None = None
    batch: Label | None = Field(None, description="A batch's id.")
    after: str | None = Field(None, max_length=2000, description="A page's `next`.")
    limit: int = Field(1000, ge=1, le=MAX_GROUPS)

    @classmethod
    def parameters(cls) -> list[dict[str, Any]]:
        return as_parameters(cls.model_json_schema()["properties"])


class UsageFigures(BaseModel):
    requests: int = Field(description="Those that ended: the sum of the next four.")
    succeeded: int
    failed: int
    cancelled: int
    expired: int
    input_tokens: int
    cached_tokens: int = Field(description="A part of `input_tokens`.")
    output_tokens: int
    reasoning_tokens: int = Field(description="A part of `output_tokens`.")
    total_tokens: int
    cost: float | None = Field(description="Null where no model had a price.")
    unpriced_tokens: int = Field(description="Those that `cost` leaves out, for want of a price.")


class UsageGroup(UsageFigures):
    """What the report is not grouped by is null."""

    start: datetime | None = Field(description="That of the hour, day or month.")
    tenant: str | None
    model: str | None = Field(description="Also null for requests that were failed on arrival.")
    batch_id: str | None = Field(description="Also null for requests outside any batch.")


class UsageReport(BaseModel):
    object: Literal["list"] = "list"
    since: datetime = Field(description="The range that was counted, widened to whole hours.")
    until: datetime
    group_by: list[str]
    data: list[UsageGroup] = Field(description="In order of start, tenant, model and batch.")
    total: UsageFigures = Field(description="Of all pages.")
    has_more: bool
    next: str | None = Field(description="Give it as `after`, for the next page.")
