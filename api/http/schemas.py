"""Models of queries, bodies and replies, for validation and for the OpenAPI document."""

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
    """A query model that FastAPI parses. An unknown parameter gets a 400."""

    model_config = ConfigDict(defer_build=False)
    key_kind: ClassVar[str] = "parameter"


class StatusQuery(KnownParameters):
    """The query of `GET /v1/requests/{request_id}`."""

    wait: float = Field(
        0,
        ge=0,
        allow_inf_nan=False,
        description=f"Seconds to wait for the request to end, capped at {MAX_WAIT_SECONDS}.",
    )


class ListQuery(Selector):
    """The query of `GET /v1/requests`."""

    key_kind: ClassVar[str] = "parameter"

    after: str | None = Field(
        None, pattern=ids.PATTERN, description="The `last_id` of the previous page."
    )
    limit: int = Field(20, ge=1, le=MAX_PAGE_ITEMS, description="The most requests in a page.")

    @classmethod
    def parameters(cls) -> list[dict[str, Any]]:
        """The OpenAPI parameters. OpenAPI has no wildcard names, so `metadata.KEY` stands in."""
        fields = cls.model_json_schema()["properties"]
        del fields["metadata"]
        metadata = {
            "type": "string",
            "description": "Only requests whose metadata KEY has this value.",
        }
        return as_parameters(fields | {f"{METADATA_PREFIX}KEY": metadata})


def as_parameters(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """The OpenAPI parameters of a route that parses its query itself."""
    return [
        {"name": name, "in": "query", "description": its.get("description", ""), "schema": its}
        for name, its in fields.items()
    ]


class _Selection(Document):
    """A body that selects what to act on. Null or missing criteria are refused, not ignored."""

    key_kind: ClassVar[str] = "field"
    criteria: ClassVar[tuple[str, ...]]

    all: StrictBool = Field(False, description="Must be true if no criterion is given.")

    @model_validator(mode="after")
    def _check_criteria(self) -> Self:
        given = [name for name in self.criteria if name in self.model_fields_set]
        named = [name for name in ("tenant", *given) if name in self.model_fields_set]
        if null := next((name for name in named if getattr(self, name) is None), None):
            raise ValueError(f"{null}: can't be null. Give it a value, or leave it out")
        if not (given or self.all):
            choices = ", ".join(self.criteria)
            raise ValueError(f"Nothing is selected. Give any of {choices}; or else `all: true`")
        return self


class BulkBody(Selector, _Selection):
    """The requests to cancel or erase."""

    criteria: ClassVar[tuple[str, ...]] = tuple(Selector.model_fields)

    tenant: Label | None = Field(
        None, description="Whose requests. Another tenant needs an admin key."
    )
    dry_run: StrictBool = Field(False, description="Only count the matches, and change nothing.")
    cursor: Label | None = Field(
        None, description="The `cursor` of the previous reply, to continue."
    )

    @model_validator(mode="after")
    def _refuse_pending(self) -> Self:
        if set(self.status or ()) == {"pending"}:
            raise ValueError("status: give `queued`; pending requests are queued before this acts")
        return self


class BulkRetryBody(BulkBody):
    """The requests to retry, and the changes to make."""

    changes: dict[str, Any] = Field(
        {}, description="Fields that replace those of each original. A null removes one."
    )
    again: StrictBool = Field(False, description="Include requests that were already retried.")
    idempotency_key: Label | None = Field(
        None, description="Repeating the call with the same key retries no request twice."
    )


class BulkReply(BulkResult):
    """The result of one call of a bulk action."""

    has_more: bool = Field(description="If true, call again with the same body and `cursor`.")
    cursor: str | None = Field(description="Where the next call continues.")


class PauseBody(_Selection):
    """The work to pause or resume: whatever matches all the fields that are given."""

    criteria: ClassVar[tuple[str, ...]] = ("tenant", "model", "source", "batch")

    tenant: Label | None = Field(None, description="A tenant. Another tenant needs an admin key.")
    model: Label | None = Field(None, description="A model's name.")
    source: Label | None = Field(None, description="A Kafka topic that requests are read from.")
    batch: Label | None = Field(None, description="A batch's id.")


class Pauses(BaseModel):
    """A list of pauses."""

    object: Literal["list"] = "list"
    data: list[Pause]


class ErrorDetail(BaseModel):
    """An error, in OpenAI's format."""

    message: str
    type: str = Field(description="OpenAI's, such as `invalid_request_error` or `server_error`.")
    param: str | None = Field(description="The field or parameter that caused the error.")
    code: str = Field(description="A stable code for programs to test.")


class ErrorReply(BaseModel):
    """The body of every error reply."""

    error: ErrorDetail


class Outcomes(BaseModel):
    """The reply to an array: a status or an error for each item, in order."""

    data: list[Status | ErrorReply]


class Ids(Strict):
    """The requests whose results are wanted."""

    ids: list[Label] = Field(max_length=MAX_ARRAY_ITEMS, description="Up to 1,000 request ids.")


class Results(BaseModel):
    """The requests that have ended, in the order in which they were asked for."""

    data: list[Status]


class Page(BaseModel):
    """A page of requests."""

    object: Literal["list"] = "list"
    data: list[Status]
    first_id: str | None
    last_id: str | None = Field(description="Pass it as `after` to get the next page.")
    has_more: bool


class Model(BaseModel):
    """A model, in OpenAI's format."""

    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "queue-service"
    is_default: bool = Field(description="Whether it answers the requests that name no model.")
    fingerprint: str = Field(
        description="Changes with the weights in the settings. `simulated` for made-up answers."
    )


class Models(BaseModel):
    """A list of models."""

    object: Literal["list"] = "list"
    data: list[Model]


class Secrets(BaseModel):
    """The tenant's webhook secrets, newest first."""

    data: list[str]


class Rotation(Strict):
    """How to rotate the webhook secret."""

    grace: Annotated[float, Field(ge=0, le=365 * 86_400)] | None = Field(
        None,
        description="Seconds for which the old secrets keep signing. The default is 24 hours.",
        examples=[3600],
    )


class Probe(BaseModel):
    """The reply of a health check that passed."""

    status: Literal["ok"] = "ok"


_Body = (
    bodies.ChatBody
    | bodies.CompletionBody
    | bodies.EmbeddingBody
    | ResponseBody
    | bodies.RerankBody
    | bodies.ScoreBody
)


class BatchLine(NestedEnvelope):
    """The nested form of a request, which is the same as a line of an OpenAI batch file."""

    body: _Body  # type: ignore[assignment]


_One = FlatEnvelope | BatchLine
_Submitted = _One | Annotated[list[_One], Field(max_length=MAX_ARRAY_ITEMS)]


def submit_schema() -> dict[str, Any]:
    """The JSON Schema of a submit's body, with the models that it refers to under `$defs`."""
    adapter: TypeAdapter[Any] = TypeAdapter(_Submitted)
    return adapter.json_schema(ref_template="#/components/schemas/{model}")
