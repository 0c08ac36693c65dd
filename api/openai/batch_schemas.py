"""The bodies and replies of the routes under /v1/batches."""

from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, Literal

import orjson
from pydantic import AfterValidator, BaseModel, Field, TypeAdapter

from queue_service.base import wording
from queue_service.ledger.batches.batches import ANY_ENDPOINT, BatchReport, State
from queue_service.protocol import bodies
from queue_service.protocol.body_fields import Strict
from queue_service.protocol.envelope import Priority, Webhook
from queue_service.settings.durations import Retention

MAX_WINDOW_DAYS = 3650

_SECONDS: TypeAdapter[float] = TypeAdapter(Retention)
_END_TIMES = ("completed", "failed", "expired", "cancelled")


def to_seconds(window: str) -> float:
    return _SECONDS.validate_python(window)


def _check_window(window: str) -> str:
    with suppress(ValueError):
        if window[-1:].isalpha() and 1 <= to_seconds(window) <= MAX_WINDOW_DAYS * 86_400:
            return window
    raise ValueError(f'must be from "1s" to "{MAX_WINDOW_DAYS}d", such as "90m" or "24h"')


def _check_endpoint(endpoint: str) -> str:
    if bodies.endpoint_of(endpoint) not in (known := [*bodies.BODIES, ANY_ENDPOINT]):
        raise ValueError(f"{wording.quoted(endpoint)} is not one of {', '.join(known)}")
    return endpoint


Window = Annotated[str, Field(max_length=20, examples=["24h"]), AfterValidator(_check_window)]
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16, fail_fast=True),
]


class ExpiresAfter(Strict):
    """How long the output files are kept."""

    anchor: Literal["created_at"]
    seconds: int = Field(ge=3600, le=30 * 86_400)


class _BatchOptions(Strict):
    metadata: Metadata | None = Field(None, description="Your own labels, returned with the batch.")
    webhook: Webhook | None = Field(None, description="A URL that is called when the batch ends.")
    priority: Priority | None = Field(
        None, description="The priority of lines that don't set their own."
    )


class RetryBatchBody(_BatchOptions):
    """Changes for the new batch. A field that is left out keeps the original's value."""

    completion_window: Window | None = None


class CreateBatchBody(_BatchOptions):
    """The batch to create."""

    input_file_id: str = Field(
        max_length=200, description="The id of a file that was uploaded with the purpose `batch`."
    )
    endpoint: Annotated[str, AfterValidator(_check_endpoint), Field(examples=[bodies.CHAT])] = (
        Field(description="The `url` of the lines, or `any` to mix endpoints.")
    )
    completion_window: Window = Field(
        "24h", description="How long the batch may run before it expires, such as `90m` or `24h`."
    )
    output_expires_after: ExpiresAfter | None = None
    order: Literal["prefix", "file"] = Field(
        "prefix",
        description=(
            "The order in which lines run. `prefix` groups similar prompts for the engine's cache."
        ),
    )


class RequestCounts(BaseModel):
    """How many lines a batch has, and how many have ended."""

    total: int
    completed: int
    failed: int


class Progress(BaseModel):
    """The current speed of a running batch."""

    lines_per_second: float
    tokens_per_second: float
    eta_seconds: float | None


class BatchObject(BaseModel):
    """A batch, in OpenAI's format. Times are Unix seconds."""

    id: str
    object: Literal["batch"] = "batch"
    endpoint: str
    input_file_id: str
    completion_window: str
    status: State
    model: str | None
    output_file_id: str | None = Field(description="The file with the lines that succeeded.")
    error_file_id: str | None = Field(description="The file with the lines that did not succeed.")
    errors: dict[str, Any] | None = Field(description="Why the input file was rejected.")
    request_counts: RequestCounts
    usage: dict[str, Any]
    metadata: dict[str, str] | None
    retry_of: str | None = Field(description="The batch that this one retries.")
    progress: Progress | None = Field(description="Null unless the batch is `in_progress`.")
    paused_reason: str | None = Field(description="Set while its tenant's budget is spent.")
    created_at: int
    expires_at: int
    in_progress_at: int | None
    finalizing_at: int | None
    cancelling_at: int | None
    completed_at: int | None
    failed_at: int | None
    expired_at: int | None
    cancelled_at: int | None


class BatchPage(BaseModel):
    """A page of batches."""

    object: Literal["list"] = "list"
    data: list[BatchObject]
    first_id: str | None
    last_id: str | None
    has_more: bool


def batch_object(report: BatchReport, paused_reason: str | None = None) -> BatchObject:
    batch = report.batch
    plain = ("id", "endpoint", "input_file_id", "completion_window", "status", "model", "retry_of")
    times = ("created_at", "expires_at", "in_progress_at", "finalizing_at", "cancelling_at")
    fields = {name: getattr(batch, name) for name in plain}
    fields |= {name: _unix(getattr(batch, name)) for name in times}
    fields |= {f"{s}_at": _unix(batch.ended_at) if batch.status == s else None for s in _END_TIMES}
    return BatchObject(
        output_file_id=batch.output_file_id,
        error_file_id=batch.error_file_id,
        errors={"object": "list", "data": orjson.loads(batch.errors)} if batch.errors else None,
        request_counts=RequestCounts(
            total=batch.total or 0, completed=report.completed, failed=report.failed
        ),
        usage=report.usage.document(),
        metadata=orjson.loads(batch.metadata or b"null"),
        progress=_progress(report) if batch.status == "in_progress" else None,
        paused_reason=paused_reason,
        **fields,
    )


def _progress(report: BatchReport) -> Progress:
    left = (report.batch.total or 0) - report.completed - report.failed
    rate = report.lines_per_second
    return Progress(
        lines_per_second=round(rate, 3),
        tokens_per_second=round(report.tokens_per_second, 1),
        eta_seconds=round(left / rate, 1) if rate > 0 else None,
    )


def _unix(moment: datetime | None) -> int | None:
    return None if moment is None else int(moment.timestamp())
