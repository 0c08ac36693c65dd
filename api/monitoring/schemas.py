"""The replies about the fleet and its past. A figure that can't be told just now is null."""

from datetime import datetime
from typing import ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from queue_service.base.validation import Document
from queue_service.ledger.stats.history import MAX_SECONDS
from queue_service.protocol.envelope import Label
from queue_service.protocol.pauses import Pause

State = Literal["waiting", "starting", "ready", "draining", "failed"]
Condition = Literal[
    "idle",
    "working",
    "starting",
    "scaling_up",
    "overloaded",
    "retrying",
    "stalled",
    "paused",
    "no_model",
    "no_workers",
    "no_replicas",
    "no_accelerator",
    "start_failed",
]
IntakeState = Literal["ok", "paused", "full", "stuck", "missing", "unknown"]


class _Shape(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class FleetReplica(_Shape):
    name: str
    state: State
    """`waiting` is for a node with its accelerators, so it has no host or pid."""
    host: str | None
    pid: int | None
    in_flight: int
    revision: str | None
    error: str | None
    pool: int | None
    """Its place in the model's `pools`. Null if it is outdated, or that can't be told."""
    outdated: bool
    """It runs on earlier settings, until its successor is ready."""
    accelerators: int
    """How many it holds."""
    waiting_seconds: float | None


class FleetPool(_Shape):
    """One entry of the settings' `models`."""

    accelerator: str | None
    """What one replica holds, in words."""
    min: int
    max: int
    desired: int
    ready: int
    reason: str
    """Why `desired` is that many."""
    blocked_reason: str | None
    """Why it has fewer than that."""


class Rates(_Shape):
    """Each a second, over about the last minute."""

    arriving: float
    ending: float
    """Those that succeed or fail. Cancels and expiries don't count."""
    tokens: float
    """Prompt and answer together."""


class TenantBacklog(_Shape):
    tenant: str
    queued: int
    running: int
    paused: int
    oldest_wait_seconds: float | None


class FleetModel(_Shape):
    name: str
    condition: Condition
    explanation: str
    """Why the backlog moves as it does, and what to do about it."""
    blocked_reason: str | None
    """What holds the model, or one of its pools, back. Null where nothing does."""
    queued: int
    running: int
    paused: int
    """How many of the queued a pause holds."""
    retrying: int
    """How many of the queued wait out a failed attempt."""
    oldest_wait_seconds: float | None
    """The age of the oldest request that is next in its line and not paused."""
    eta_seconds: float | None
    """When the backlog will be gone at the present rates. Null unless it shrinks."""
    rates: Rates | None
    tenants: list[TenantBacklog]
    """The 50 largest backlogs, largest first."""
    desired_replicas: int
    replicas: list[FleetReplica]
    pools: list[FleetPool]
    """Empty for a model that the settings no longer have."""
    rollout_error: str | None
    """Why a new version can't start, while the old one goes on serving."""


class TopicIntake(_Shape):
    topic: str
    state: IntakeState
    lag: int | None
    """Records on Kafka that are not in the ledger yet."""
    stuck_partitions: list[int]
    reason: str | None
    """Null where the state is `ok`."""


class Deliveries(_Shape):
    kind: Literal["webhook", "topic"]
    owed: int
    oldest_seconds: float | None


class Fleet(_Shape):
    measured_at: datetime
    models: list[FleetModel]
    pauses: list[Pause]
    problems: list[str]
    """What is wrong with the service as a whole, a sentence each."""
    workers_up: bool
    """Whether a `queue-service workers` leads."""
    kafka_up: bool
    intake_lag: int | None
    """The sum over `intake`."""
    intake: list[TopicIntake]
    deliveries: list[Deliveries]
    open_batches: int
    dead_letters: int | None
    """How many Kafka still keeps."""
    oldest_transaction_seconds: float
    """The age of the oldest transaction that holds vacuum back in the ledger's database, or 0."""


class HistoryQuery(Document):
    model_config = ConfigDict(defer_build=False)
    key_kind: ClassVar[str] = "parameter"

    seconds: int = Field(3600, ge=60, le=MAX_SECONDS, description="How far to look back.")
    model: Label | None = Field(None, description="Without it, every model.")


class HistoryPoint(_Shape):
    """Means over one step. The last three are each a second."""

    at: datetime
    """When the step began."""
    queued: float
    running: float
    ready_replicas: float
    arriving: float
    ending: float
    tokens: float


class ModelHistory(_Shape):
    name: str
    points: list[HistoryPoint]
    """Oldest first. A step in which nothing was sampled is left out."""


class FleetHistory(_Shape):
    start: datetime
    end: datetime
    step_seconds: int
    models: list[ModelHistory]
