"""The shapes of queries and replies, for checking the first and for OpenAPI."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from queue_service import bodies, ids
from queue_service.envelope import FlatEnvelope, Label, NestedEnvelope
from queue_service.ledger.claims import ReplicaState
from queue_service.limits import MAX_ARRAY_ITEMS, MAX_PAGE_ITEMS, MAX_WAIT_SECONDS
from queue_service.status import State, Status
from queue_service.validation import Document


class _Query(Document):
    model_config = ConfigDict(defer_build=False)
    key_kind: ClassVar[str] = "parameter"


class StatusQuery(_Query):
    wait: float = Field(
        0,
        ge=0,
        allow_inf_nan=False,
        description=f"Seconds to wait for the end. More than {MAX_WAIT_SECONDS} counts as that.",
    )


class ListQuery(_Query):
    after: str | None = Field(None, pattern=ids.PATTERN, description="The last id of a page.")
    limit: int = Field(20, ge=1, le=MAX_PAGE_ITEMS)
    status: State | None = None
    model: Label | None = None
    custom_id: Label | None = None


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(BaseModel):
    error: ErrorDetail


class Outcomes(BaseModel):
    data: list[Status | ErrorReply]


class Page(BaseModel):
    object: Literal["list"] = "list"
    data: list[Status]
    first_id: str | None
    last_id: str | None
    has_more: bool


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "queue-service"


class Models(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


class FleetReplica(BaseModel):
    name: str
    state: ReplicaState
    host: str
    pid: int
    in_flight: int
    revision: str | None
    error: str | None


class FleetModel(BaseModel):
    name: str
    queued: int
    running: int
    desired_replicas: int
    blocked_reason: str | None
    replicas: list[FleetReplica]


class Fleet(BaseModel):
    models: list[FleetModel]


class Secrets(BaseModel):
    data: list[str]


class Rotation(Document):
    model_config = ConfigDict(strict=True)
    key_kind: ClassVar[str] = "field"

    grace: Annotated[float, Field(ge=0, le=365 * 86_400)] | None = Field(
        None, description="Seconds for which the old secrets go on signing. 24 hours unless given."
    )


class Probe(BaseModel):
    status: Literal["ok"] = "ok"


class BatchLine(NestedEnvelope):
    """The nested spelling of a request: a line of an OpenAI batch."""

    body: bodies.ChatBody | bodies.CompletionBody | bodies.EmbeddingBody  # type: ignore[assignment]


_One = FlatEnvelope | BatchLine
_Submitted = _One | Annotated[list[_One], Field(max_length=MAX_ARRAY_ITEMS)]


def submit_schema() -> dict[str, Any]:
    """The body of a submit, which the route parses itself. Its parts are under `$defs`."""
    adapter: TypeAdapter[Any] = TypeAdapter(_Submitted)
    return adapter.json_schema(ref_template="#/components/schemas/{model}")
