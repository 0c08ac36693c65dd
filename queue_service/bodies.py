"""The OpenAI bodies that a request may carry.

These models only check: the engine gets the sender's own JSON, in its own key order. They are also
the allowlist for engine parameters, since tenants share engines.
"""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from queue_service.limits import MAX_CONTENT_PARTS, MAX_MESSAGES
from queue_service.validation import Document

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"

MAX_INPUTS = 2048

T = TypeVar("T")

# Without fail_fast, each bad item of a long list would cost a kilobyte of error.
Items = Annotated[list[T], Field(fail_fast=True)]
TokenCount = Annotated[int, Field(ge=1, le=100_000_000)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
TokenIds = Annotated[Items[TokenId], Field(min_length=1)]
Text = Annotated[str, Field(min_length=1)]
Inputs = (
    Text
    | Annotated[Items[Text], Field(min_length=1, max_length=MAX_INPUTS)]
    | TokenIds
    | Annotated[Items[TokenIds], Field(min_length=1, max_length=MAX_INPUTS)]
)
Stop = Annotated[str, Field(min_length=1, max_length=1000)]
Object = dict[str, Any]
LogitBias = Annotated[
    dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]],
    Field(max_length=1024, fail_fast=True),
]


class Strict(Document):
    model_config = ConfigDict(strict=True)
    key_kind: ClassVar[str] = "field"


class _Open(BaseModel):
    """A part whose further keys differ from model to model."""

    model_config = ConfigDict(strict=True, extra="allow", defer_build=True)


class ContentPart(_Open):
    type: str
    text: str | None = None

    @model_validator(mode="after")
    def _check_text(self) -> Self:
        if self.type == "text" and self.text is None:
            raise ValueError("a part of type 'text' needs `text`")
        return self


class Message(_Open):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Items[ContentPart] | None = None

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs `content`")
        return self


class ResponseFormat(_Open):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Object | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("the type 'json_schema' needs `json_schema`")
        return self


class _Body(Strict):
    model: str | None = None
    user: str | None = None


class _Sampling(_Body):
    max_tokens: TokenCount | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    n: int | None = Field(None, ge=1, le=128)
    stop: Stop | Annotated[Items[Stop], Field(max_length=16)] | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: LogitBias | None = None
    response_format: ResponseFormat | None = None
    stream: bool | None = Field(None, description="Ignored.")
    stream_options: Object | None = Field(None, description="Ignored.")

    # Beyond OpenAI, as vLLM spells them.
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0, le=100)
    min_tokens: int | None = Field(None, ge=0, le=100_000_000)
    ignore_eos: bool | None = None
    stop_token_ids: Items[TokenId] | None = Field(None, max_length=64)
    skip_special_tokens: bool | None = None
    structured_outputs: Object | None = None


class ChatParameters(_Sampling):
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

    # Beyond OpenAI, as vLLM spells them.
    chat_template_kwargs: Object | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    @model_validator(mode="after")
    def _refuse_templates(self) -> Self:
        if "chat_template" in (self.chat_template_kwargs or {}):
            raise ValueError("chat_template_kwargs can't replace the model's chat_template")
        return self


def _count_parts(messages: Any) -> Any:
    """Before they are checked one by one, which is what takes the time."""
    if isinstance(messages, list):
        contents = (message.get("content") for message in messages if isinstance(message, dict))
        parts = sum(len(content) for content in contents if isinstance(content, list))
        if parts > MAX_CONTENT_PARTS:
            raise ValueError(
                f"has {parts:,} content parts, over the limit of {MAX_CONTENT_PARTS:,}"
            )
    return messages


Messages = Annotated[
    Items[Message], Field(min_length=1, max_length=MAX_MESSAGES), BeforeValidator(_count_parts)
]


class ChatBody(ChatParameters):
    messages: Messages
    metadata: Object | None = None


class CompletionBody(_Sampling):
    prompt: Inputs
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool | None = None
    suffix: str | None = None
    best_of: int | None = Field(None, ge=1, le=20)


class EmbeddingBody(_Body):
    input: Inputs
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, ge=1, le=1_000_000)


BODIES: dict[str, type[_Body]] = {
    CHAT: ChatBody,
    COMPLETIONS: CompletionBody,
    EMBEDDINGS: EmbeddingBody,
}
