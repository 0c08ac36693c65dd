"""The queries, bodies and replies of the routes under /v1/responses."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from queue_service.protocol.body_fields import Object
from queue_service.protocol.envelope import Options
from queue_service.protocol.responses.body import ResponseBody


class ResponseCall(ResponseBody, Options):
    """OpenAI's parameters for a response, and the queue's options."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "Why is the sky blue?"}]})

    previous_response_id: str | None = None  # type: ignore[assignment]
    stream: bool | None = Field(None, description="Reply with server-sent events.")


class RetrieveQuery(BaseModel):
    """The query for one response. OpenAI's other parameters, such as `include[]`, are ignored."""

    stream: bool = Field(False, description="Reply with server-sent events.")
    starting_after: int = Field(-1, ge=-1, description="The last `sequence_number` that was read.")


class ItemsQuery(BaseModel):
    """The query for a response's input items."""

    after: str | None = Field(None, description="The `last_id` of the previous page.")
    limit: int = Field(20, ge=1, le=100, description="The most items in a page.")
    order: Literal["asc", "desc"] = Field("desc", description="`desc` puts the last item first.")


class ResponseObject(BaseModel):
    """A response, in OpenAI's format. It also echoes the parameters that were sent."""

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
    """Confirms that a response was deleted."""

    id: str
    object: Literal["response"] = "response"
    deleted: Literal[True] = True


class InputItems(BaseModel):
    """A page of a response's input items."""

    object: Literal["list"] = "list"
    data: list[Object]
    first_id: str | None
    last_id: str | None
    has_more: bool
