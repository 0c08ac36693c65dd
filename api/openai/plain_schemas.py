"""What OpenAPI says of the plain calls. The checking is done by `queue_service.envelope`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from queue_service import bodies
from queue_service.envelope import Options


class _Streamable(Options):
    stream: bool | None = Field(None, description="Reply with server-sent events.")
    stream_options: bodies.Object | None = Field(None, description="Takes `include_usage`.")


class ChatCall(_Streamable, bodies.ChatBody):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hi"}]}]}
    )


class CompletionCall(_Streamable, bodies.CompletionBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Once upon a time"}]})


class EmbeddingCall(Options, bodies.EmbeddingBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "Hi"}]})


class _Answer(BaseModel):
    """The engine's response, with whatever else it holds."""

    model_config = ConfigDict(extra="allow")

    model: str
    usage: bodies.Object | None = None


class Completion(_Answer):
    id: str
    object: Literal["chat.completion", "text_completion"]
    created: int
    choices: list[bodies.Object]


class Embeddings(_Answer):
    object: Literal["list"]
    data: list[bodies.Object]
