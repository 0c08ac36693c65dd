"""The queries of the response routes, and what OpenAPI says of their bodies and replies."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from queue_service.protocol.body_fields import Object
from queue_service.protocol.envelope import Options
from queue_service.protocol.responses.body import ResponseBody


class ResponseCall(ResponseBody, Options):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "Why is the sky blue?"}]})

    previous_response_id: str | None = None  # type: ignore[assignment]
    stream: bool | None = Field(None, description="Reply with server-sent events.")


class RetrieveQuery(BaseModel):
    """OpenAI's other parameters, such as `include[]`, are let through and change nothing."""

    stream: bool = False
    starting_after: int = Field(-1, ge=-1, description="The last `sequence_number` that was read.")


class ItemsQuery(BaseModel):
    after: str | None = Field(None, description="A page's `last_id`.")
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


class ResponseObject(BaseModel):
    """As OpenAI's, with the parameters that were asked for."""

    model_config = ConfigDict(extra="allow")

    id: str
    object: Literal["response"]
    created_at: int
    model: str = Field(description="Empty while the request is still on Kafka.")
    status: Literal["queued", "in_progress", "completed", "incomplete", "failed", "cancelled"]
    output: list[Object]
    error: Object | None
    incomplete_details: Object | None
    usage: Object | None


class DeletedResponse(BaseModel):
    id: str
    object: Literal["response"] = "response"
    deleted: Literal[True] = True


class InputItems(BaseModel):
    object: Literal["list"] = "list"
    data: list[Object]
    first_id: str | None
    last_id: str | None
    has_more: bool
