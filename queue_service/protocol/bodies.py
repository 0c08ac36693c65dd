"""The OpenAI bodies that a request may carry.

These models only validate: the engine gets the sender's own JSON, in its own key order. They are
also the allowlist for engine parameters, since tenants share engines.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from queue_service.protocol.body_fields import (
    Body,
    Decoding,
    Inputs,
    Items,
    Object,
    Open,
    TokenCount,
    check_template_kwargs,
    count_parts,
)
from queue_service.protocol.limits import MAX_MESSAGES
from queue_service.protocol.responses.body import ResponseBody

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
RESPONSES = "/v1/responses"


class ContentPart(Open):
    """One part of a message's content, such as text or an image."""

    type: str
    text: str | None = None

    @model_validator(mode="after")
    def _check_text(self) -> Self:
        if self.type == "text" and self.text is None:
            raise ValueError("a part of type 'text' needs `text`")
        return self


class Message(Open):
    """A chat message."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Items[ContentPart] | None = None

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs `content`")
        return self


class ResponseFormat(Open):
    """The format that the answer must have."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Object | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("the type 'json_schema' needs `json_schema`")
        return self


class _Sampling(Decoding):
    n: int | None = Field(None, ge=1, le=128)
    response_format: ResponseFormat | None = None


class ChatParameters(_Sampling):
    """The parameters of a chat, apart from its messages."""

    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tools: Items[Object] | None = Field(None, max_length=128)
    tool_choice: str | Object | None = None
    parallel_tool_calls: bool | None = None
    functions: Items[Object] | None = Field(None, max_length=128)
    function_call: str | Object | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None
    modalities: Items[str] | None = None
    audio: Object | None = None
    prediction: Object | None = None
    web_search_options: Object | None = None
    service_tier: str | None = None
    store: bool | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: Object | None = None

    # vLLM's extensions to OpenAI's parameters.
    chat_template_kwargs: Object | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    include_reasoning: bool | None = None
    thinking_token_budget: int | None = Field(None, ge=0, le=100_000_000)

    @model_validator(mode="after")
    def _check_template_kwargs(self) -> Self:
        check_template_kwargs(self.chat_template_kwargs or {})
        return self


def _count_parts(messages: Any) -> Any:
    if isinstance(messages, list):
        count_parts(message.get("content") for message in messages if isinstance(message, dict))
    return messages


Messages = Annotated[
    Items[Message], Field(min_length=1, max_length=MAX_MESSAGES), BeforeValidator(_count_parts)
]


class ChatBody(ChatParameters):
    """The body of a request to /v1/chat/completions."""

    messages: Messages
    metadata: Object | None = None


class CompletionBody(_Sampling):
    """The body of a request to /v1/completions."""

    prompt: Inputs
    max_tokens: int | None = Field(None, ge=0, le=100_000_000)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool | None = None
    suffix: str | None = None
    best_of: int | None = Field(None, ge=1, le=20)

    @model_validator(mode="after")
    def _check_output(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("`max_tokens` of 0 gives nothing, unless `echo` is true")
        return self


class EmbeddingBody(Body):
    """The body of a request to /v1/embeddings."""

    input: Inputs
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, ge=1, le=1_000_000)


BODIES: dict[str, type[Body]] = {
    CHAT: ChatBody,
    COMPLETIONS: CompletionBody,
    EMBEDDINGS: EmbeddingBody,
    RESPONSES: ResponseBody,
}
