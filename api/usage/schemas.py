"""The query and the reply of `GET /v1/usage`."""

import re
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, AwareDatetime, BaseModel, BeforeValidator, Field

from queue_service.api.http.schemas import as_parameters
from queue_service.base import wording
from queue_service.base.validation import Document
from queue_service.ledger.queue.usage import PERIODS
from queue_service.protocol.envelope import Label
from queue_service.protocol.selector import METADATA_PREFIX

MAX_GROUPS = 10_000

_GROUPINGS = ("tenant", "model", "batch", "key", *PERIODS)


def _groupings(given: list[str]) -> list[str]:
    names = list(dict.fromkeys(name for text in given for name in text.split(",") if name))
    for name in names:
        if name not in _GROUPINGS and not name.startswith(METADATA_PREFIX):
            raise ValueError(wording.unknown("grouping", name, [*_GROUPINGS, "metadata.KEY"]))
    if len(set(names) & set(PERIODS)) > 1:
        raise ValueError("takes only one of hour, day and month")
    return names


def _require_iso(moment: str) -> str:
    """Require an ISO date or time. pydantic would read 20270104 as seconds since 1970."""
    if not re.match(r"\d{4}-\d\d-\d\d", moment):
        raise ValueError("must be a day or a time, such as 2027-01-04 or 2027-01-04T09:00:00Z")
    # Restore the + of a UTC offset, which becomes a space in a URL unless it is escaped.
    moment = re.sub(r"(:\d\d(?:\.\d+)?) (\d\d:?\d\d)$", r"\1+\2", moment)
    return f"{moment}T00:00:00Z" if len(moment) == len("2027-01-04") else moment


def _in_utc(moment: datetime) -> datetime:
    if not 1970 <= moment.year < 9999:
        raise ValueError("is out of range")
    return moment.astimezone(UTC)


def _check_month(month: str) -> str:
    if not re.fullmatch(r"2[0-9]{3}-(0[1-9]|1[0-2])", month):
        raise ValueError("must be a month such as 2026-12")
    return month


_Moment = Annotated[AwareDatetime, BeforeValidator(_require_iso), AfterValidator(_in_utc)]


class UsageQuery(Document):
    """The query of `GET /v1/usage`."""

    key_kind: ClassVar[str] = "parameter"

    group_by: Annotated[list[str], AfterValidator(_groupings)] = Field(
        ["tenant", "model"],
        description=(
            "Any of tenant, model, batch, key and `metadata.KEY`, and one of hour, day and month "
            "(in UTC)."
        ),
    )
    since: _Moment | None = Field(
        None,
        description=(
            "The start of the range. The default is 30 days before `until`, or no "
            "limit with `batch`."
        ),
    )
    until: _Moment | None = Field(
        None, description="The end of the range, exclusive. The default is now."
    )
    month: Annotated[str, AfterValidator(_check_month)] | None = Field(
        None, description="A month in UTC, such as `2026-12`, in place of `since` and `until`."
    )
    tenant: Label | None = Field(
        None, description="Only this tenant. Another tenant needs an admin key."
    )
    model: Label | None = Field(None, description="Only this model.")
    batch: Label | None = Field(None, description="Only the batch with this id.")
    after: str | None = Field(None, max_length=2000, description="The `next` of the previous page.")
    limit: int = Field(1000, ge=1, le=MAX_GROUPS, description="The most groups in a page.")
    format: Literal["json", "csv"] = Field("json", description="`csv` has all groups, in no pages.")

    @classmethod
    def parameters(cls) -> list[dict[str, Any]]:
        return as_parameters(cls.model_json_schema()["properties"])


class UsageFigures(BaseModel):
    """Counts of requests and tokens, and their cost."""

    requests: int = Field(description="Requests that ended, in any of the next four states.")
    succeeded: int
    failed: int
    cancelled: int
    expired: int
    on_time: int = Field(description="Those that succeeded and had a deadline or were in a batch.")
    input_tokens: int
    cached_tokens: int = Field(description="Included in `input_tokens`.")
    output_tokens: int
    reasoning_tokens: int = Field(description="Included in `output_tokens`.")
    total_tokens: int
    cost: float | None = Field(description="Null if no model had a price.")
    unpriced_tokens: int = Field(
        description="Tokens left out of `cost` because they have no price."
    )


class UsageGroup(UsageFigures):
    """One row of a report. The fields that the report is not grouped by are null."""

    start: datetime | None = Field(description="The start of the hour, day or month.")
    tenant: str | None
    model: str | None = Field(description="Also null for requests that failed on arrival.")
    batch_id: str | None = Field(description="Also null for requests outside any batch.")
    key: str | None = Field(description="The id of the API key. Also null for requests from Kafka.")
    key_name: str | None
    metadata: dict[str, str | None] = Field(description="The values that the report is grouped by.")


class UsageReport(BaseModel):
    """A page of a usage report."""

    object: Literal["list"] = "list"
    since: datetime = Field(description="The start of the range, widened to a whole hour.")
    until: datetime
    group_by: list[str]
    data: list[UsageGroup] = Field(
        description="In order of start, tenant, model, batch and the rest."
    )
    total: UsageFigures = Field(description="The total over all pages.")
    has_more: bool
    next: str | None = Field(description="Pass it as `after` to get the next page.")
