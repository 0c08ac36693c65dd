"""The shapes of queries and replies, for checking the first and for OpenAPI."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictBool, TypeAdapter, model_validator

from queue_service.base.validation import Document
from queue_service.protocol import bodies, ids
from queue_service.protocol.body_fields import Strict
from queue_service.protocol.envelope import FlatEnvelope, Label, NestedEnvelope
from queue_service.protocol.limits import MAX_ARRAY_ITEMS, MAX_PAGE_ITEMS, MAX_WAIT_SECONDS
from queue_service.protocol.pauses import Pause
from queue_service.protocol.responses.body import ResponseBody
from queue_service.protocol.selector import METADATA_PREFIX, BulkResult, Selector
from queue_service.protocol.status import Status


class KnownParameters(Document):
    """A query that the framework reads. One parameter that it doesn't know refuses the call."""

    model_config = ConfigDict(defer_build=False)
    key_kind: ClassVar[str] = "parameter"


class StatusQuery(KnownParameters):
    wait: float = Field(
        0,
        ge=0,
        allow_inf_nan=False,
        description=f"Seconds to wait for the end. More than {MAX_WAIT_SECONDS} counts as that.",
    )


class ListQuery(Selector):
    key_kind: ClassVar[str] = "parameter"

    after: str | None = Field(None, pattern=ids.PATTERN, description="A page's `last_id`.")
    limit: int = Field(20, ge=1, le=MAX_PAGE_ITEMS)

    @classmethod
    def parameters(cls) -> list[dict[str, Any]]:
        """For OpenAPI, which has no way to say that a name stands for many."""
        fields = cls.model_json_schema()["properties"]
        del fields["metadata"]
        metadata = {"type": "string", "description": "With any key in place of KEY."}
        return as_parameters(fields | {f"{METADATA_PREFIX}KEY": metadata})


def as_parameters(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """What OpenAPI should say of a query that its route reads itself."""
    return [
        {"name": name, "in": "query", "description": its.get("description", ""), "schema": its}
        for name, its in fields.items()
    ]


class _Order(Document):
    """An order to act on whatever its criteria match, so none of them may be there by mistake."""

    key_kind: ClassVar[str] = "field"
    criteria: ClassVar[tuple[str, ...]]

    all: StrictBool = Field(False, description="Needed where no criterion is given.")

    @model_validator(mode="after")
    def _check_criteria(self) -> Self:
        given = [name for name in self.criteria if name in self.model_fields_set]
        if null := next((name for name in given if getattr(self, name) is None), None):
            raise ValueError(f"{null}: can't be null. Give it a value, or leave it out")
        if not (given or self.all):
            choices = ", ".join(self.criteria)
            raise ValueError(f"Nothing is selected. Give any of {choices}; or else `all: true`")
        return self


class BulkOrder(Selector, _Order):
    criteria: ClassVar[tuple[str, ...]] = tuple(Selector.model_fields)

    dry_run: StrictBool = Field(False, description="Count, and change nothing.")
    cursor: Label | None = Field(None, description="From the last reply, to go on from there.")

    @model_validator(mode="after")
    def _refuse_pending(self) -> Self:
        if set(self.status or ()) == {"pending"}:
            raise ValueError("status: give `queued`, which pending requests are before this acts")
        return self


class RetryOrder(BulkOrder):
    changes: dict[str, Any] = Field({}, description="Fields that replace each original's.")
    again: StrictBool = Field(False, description="Also those that have a retry already.")
    idempotency_key: Label | None = Field(None, description="One key retries a request once.")


class BulkPart(BulkResult):
    """What one call did."""

    has_more: bool
    cursor: str | None


class PauseOrder(_Order):
    criteria: ClassVar[tuple[str, ...]] = ("tenant", "model", "source", "batch")

    tenant: Label | None = None
    model: Label | None = None
    source: Label | None = Field(None, description="A topic.")
    batch: Label | None = Field(None, description="A batch's id.")


class Pauses(BaseModel):
    object: Literal["list"] = "list"
    data: list[Pause]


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


class Secrets(BaseModel):
    data: list[str]


class Rotation(Strict):
    grace: Annotated[float, Field(ge=0, le=365 * 86_400)] | None = Field(
        None,
        description="Seconds for which the old secrets go on signing. 24 hours unless given.",
        examples=[3600],
    )


class Probe(BaseModel):
    status: Literal["ok"] = "ok"


class BatchLine(NestedEnvelope):
    """The nested spelling of a request: a line of an OpenAI batch."""

    body: bodies.ChatBody | bodies.CompletionBody | bodies.EmbeddingBody | ResponseBody  # type: ignore[assignment]


_One = FlatEnvelope | BatchLine
_Submitted = _One | Annotated[list[_One], Field(max_length=MAX_ARRAY_ITEMS)]


def submit_schema() -> dict[str, Any]:
    """The body of a submit, which the route parses itself. Its parts are under `$defs`."""
    adapter: TypeAdapter[Any] = TypeAdapter(_Submitted)
    return adapter.json_schema(ref_template="#/components/schemas/{model}")
