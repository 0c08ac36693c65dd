"""The replies of `/v1/fleet` and its history. A value that is unknown at the moment is null."""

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
IntakeState = Literal["ok", "paused", "limited", "full", "stuck", "missing", "unknown"]


class _Schema(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class FleetReplica(_Schema):
    """One replica of a model."""

    name: str
    state: State
    """A `waiting` replica needs a node with free accelerators, so it has no host or pid."""
    host: str | None
    pid: int | None
    in_flight: int
    """The requests that it is running."""
    revision: str | None
    """The revision of the model's weights."""
    error: str | None
    """Its engine's last error."""
    pool: int | None
    """Its index in the model's `pools`. Null if it is outdated or the pool is unknown."""
    outdated: bool
    """It runs on earlier settings until its replacement is ready."""
    accelerators: int
    """The number of GPUs or TPU chips that it holds."""
    waiting_seconds: float | None
    """How long it has waited for a node."""


class FleetPool(_Schema):
    """A group of a model's replicas: one entry under `models` in the settings."""

    accelerator: str | None
    """The accelerators of one replica, such as `1 x L4`."""
    min: int
    max: int
    desired: int
    ready: int
    reason: str
    """Why `desired` has this value."""
    blocked_reason: str | None
    """Why fewer replicas than `desired` are running."""


class Rates(_Schema):
    """Rates per second, averaged over about the last minute."""

    arriving: float
    """Requests that were queued."""
    ending: float
    """Requests that succeeded or failed. Cancelled and expired ones don't count."""
    tokens: float
    """Input and output tokens together."""


class TenantBacklog(_Schema):
    """One tenant's unfinished requests for a model."""

    tenant: str
    queued: int
    running: int
    paused: int
    oldest_wait_seconds: float | None


class FleetModel(_Schema):
    """One model's queue and replicas."""

    name: str
    condition: Condition
    explanation: str
    """The condition in words, with what to do about it."""
    blocked_reason: str | None
    """What blocks the model or one of its pools, if anything does."""
    queued: int
    running: int
    paused: int
    """How many of the queued requests are held by a pause or a spent budget."""
    retrying: int
    """How many of the queued requests are in backoff after a failed attempt."""
    oldest_wait_seconds: float | None
    """The age of the oldest request that is first in its flow and not paused."""
    eta_seconds: float | None
    """When the backlog will be gone at the current rates. Null unless it is shrinking."""
    rates: Rates | None
    tenants: list[TenantBacklog]
    """The 50 largest backlogs, largest first."""
    desired_replicas: int
    replicas: list[FleetReplica]
    pools: list[FleetPool]
    """Empty for a model that the settings no longer have."""
    rollout_error: str | None
    """Why a new version can't start. The old version keeps serving meanwhile."""


class TopicIntake(_Schema):
    """Intake's progress on one Kafka topic."""

    topic: str
    state: IntakeState
    lag: int | None
    """Records on Kafka that are not in the ledger yet."""
    stuck_partitions: list[int]
    reason: str | None
    """The cause of the state. Null if the state is `ok`."""


class Deliveries(_Schema):
    """The deliveries of one kind that are waiting in the outbox."""

    kind: Literal["webhook", "topic"]
    owed: int
    """How many are waiting."""
    oldest_seconds: float | None
    """The age of the oldest."""


class Fleet(_Schema):
    """A snapshot of the whole service."""

    measured_at: datetime
    models: list[FleetModel]
    pauses: list[Pause]
    problems: list[str]
    """Problems of the service as a whole, one sentence each."""
    workers_up: bool
    """Whether a `queue-service workers` process is the leader."""
    kafka_up: bool
    intake_lag: int | None
    """The total lag of the topics in `intake`."""
    intake: list[TopicIntake]
    deliveries: list[Deliveries]
    open_batches: int
    dead_letters: int | None
    """How many dead letters Kafka still retains."""
    oldest_transaction_seconds: float
    """The age of the oldest transaction that holds vacuum back in the ledger's database, or 0."""


class HistoryQuery(Document):
    """The query of `GET /v1/fleet/history`."""

    model_config = ConfigDict(defer_build=False)
    key_kind: ClassVar[str] = "parameter"

    seconds: int = Field(3600, ge=60, le=MAX_SECONDS, description="How many seconds to look back.")
    model: Label | None = Field(None, description="Only this model. The default is all.")


class HistoryPoint(_Schema):
    """Averages over one step. `arriving`, `ending` and `tokens` are rates per second."""

    at: datetime
    """When the step began."""
    queued: float
    running: float
    ready_replicas: float
    arriving: float
    ending: float
    tokens: float


class ModelHistory(_Schema):
    """One model's queue over time."""

    name: str
    points: list[HistoryPoint]
    """Oldest first. A step in which nothing was sampled is left out."""


class FleetHistory(_Schema):
    """The queues of all models over time."""

    start: datetime
    end: datetime
    step_seconds: int
    models: list[ModelHistory]
