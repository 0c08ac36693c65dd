"""The selector that listings and bulk actions take, and the result of a bulk action."""

import re
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Literal

import orjson
from pydantic import AfterValidator, AwareDatetime, BeforeValidator, Field, model_validator

from queue_service.base import wording
from queue_service.base.validation import Document
from queue_service.protocol.envelope import Label
from queue_service.protocol.limits import MAX_SELECTOR_KEYS
from queue_service.protocol.status import Reply, State

METADATA_PREFIX = "metadata."

Action = Literal["cancel", "retry", "erase"]


def as_text(value: str | float) -> str:
    """A metadata value in the form that is compared: numbers and booleans become JSON text."""
    return value if isinstance(value, str) else orjson.dumps(value).decode()


def _comparable(value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise ValueError("must be a string, a number or a boolean")
    return as_text(value)


def _several(states: Any) -> Any:
    given = [states] if isinstance(states, str) else states
    if isinstance(given, list | tuple) and all(isinstance(text, str) for text in given):
        return [state for text in given for state in text.split(",")]
    return given


def _require_iso(moment: Any) -> Any:
    """Require an ISO time. pydantic would read 20270104 as seconds since 1970."""
    if isinstance(moment, datetime) or re.match(r"\d{4}-\d\d-\d\d", str(moment)):
        return moment
    raise ValueError("must be a time such as 2027-01-04T09:30:00Z")


def _in_utc(moment: datetime) -> datetime:
    try:
        return moment.astimezone(UTC)
    except OverflowError:
        raise ValueError("is out of range") from None


_States = Annotated[
    list[State],
    Field(min_length=1),
    BeforeValidator(_several, json_schema_input_type=State | list[State]),
]
_Value = Annotated[str, BeforeValidator(_comparable, json_schema_input_type=str | float | bool)]
_Metadata = Annotated[dict[str, _Value], Field(min_length=1, max_length=MAX_SELECTOR_KEYS)]
_Moment = Annotated[AwareDatetime, BeforeValidator(_require_iso), AfterValidator(_in_utc)]


class Selector(Document):
    """A request matches if it meets every criterion that is given."""

    key_kind: ClassVar[str] = "field"

    status: _States | None = Field(
        None, description="Only requests in this state, or in any of several."
    )
    model: Label | None = Field(None, description="Only requests for this model.")
    batch: Label | None = Field(None, description="Only lines of the batch with this id.")
    custom_id: Label | None = Field(None, description="Only requests with this custom id.")
    metadata: _Metadata | None = Field(
        None, description="Only requests with these values. Also written `metadata.KEY`."
    )
    created_after: _Moment | None = Field(
        None, description="Only requests created at or after this time."
    )
    created_before: _Moment | None = Field(
        None, description="Only requests created before this time."
    )

    @model_validator(mode="before")
    @classmethod
    def _gather_metadata(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        dotted = [name for name in data if name.startswith(METADATA_PREFIX)]
        if not dotted:
            return data
        if "metadata" in data:
            raise ValueError(f"Give either {wording.quoted(dotted[0])} or `metadata`, not both")
        metadata = {name.removeprefix(METADATA_PREFIX): data[name] for name in dotted}
        return {name: data[name] for name in data.keys() - dotted} | {"metadata": metadata}


class Skipped(Reply):
    """The requests that were skipped for one reason. `id` and `message` are those of the first."""

    code: str
    count: int
    id: str
    message: str


class BulkResult(Reply):
    """The result of a bulk cancel, retry or erase."""

    action: Action
    dry_run: bool
    count: int = Field(description="The requests acted on, or that would be in a dry run.")
    skipped: list[Skipped]
    stopped_batches: list[str] = Field(
        [], description="Batches that were cancelled because all their lines were selected."
    )
    intake_behind: bool = Field(
        description="If true, requests that were still on Kafka may have been missed."
    )
