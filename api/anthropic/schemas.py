"""The bodies of Anthropic's calls. Hints such as `cache_control` are accepted, and ignored."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from queue_service.protocol.body_fields import Items, Object, Open, Stop, Strict, TokenCount
from queue_service.protocol.envelope import Label, Options
from queue_service.protocol.limits import MAX_CONTENT_PARTS, MAX_MESSAGES


class TextBlock(Open):
    """Text."""

    type: Literal["text"]
    text: str


class _Base64(Open):
    type: Literal["base64"]
    media_type: str
    data: str


class _Url(Open):
    type: Literal["url"]
    url: str


class ImageBlock(Open):
    """An image."""

    type: Literal["image"]
    source: _Base64 | _Url = Field(discriminator="type")


class _PlainText(Open):
    type: Literal["text"]
    data: str


class DocumentBlock(Open):
    """A document of plain text."""

    type: Literal["document"]
    source: _PlainText
    title: str | None = None
    context: str | None = None


class ToolUseBlock(Open):
    """A call of a tool."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: Object


class ThinkingBlock(Open):
    """Earlier reasoning, which is not shown to the model again."""

    type: Literal["thinking", "redacted_thinking"]


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


_AS_BLOCKS = BeforeValidator(_as_blocks, json_schema_input_type=str | list[Object])
_NOT_TOO_MANY = Field(max_length=MAX_CONTENT_PARTS)

Content = Annotated[TextBlock | ImageBlock | DocumentBlock, Field(discriminator="type")]


class ToolResultBlock(Open):
    """What a tool returned."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Items[Content], _NOT_TOO_MANY, _AS_BLOCKS] | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None


Block = Annotated[
    TextBlock | ImageBlock | DocumentBlock | ToolUseBlock | ToolResultBlock | ThinkingBlock,
    Field(discriminator="type"),
]


class Turn(Open):
    """One message of a conversation."""

    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Block], _NOT_TOO_MANY, _AS_BLOCKS]


class Tool(Open):
    """A tool that the caller runs. The service has no tools of its own."""

    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: Object
    strict: bool | None = None


class ToolChoice(Strict):
    """Whether the model must call a tool, and which."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Open):
    """Whether a reasoning model thinks first. Only `max_tokens` limits how long."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str | None = Field(None, description="With `omitted`, the answer has no thinking.")


class OutputFormat(Open):
    """The JSON schema that the answer must match."""

    type: Literal["json_schema"]
    json_schema: Object = Field(alias="schema")


class OutputConfig(Strict):
    """The answer's format, and how hard a reasoning model works on it."""

    effort: str | None = None
    format: OutputFormat | None = None


class CountBody(Strict):
    """A conversation."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hi"}]}]}
    )

    model: str | None = None
    messages: Items[Turn] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Annotated[Items[TextBlock], _NOT_TOO_MANY, _AS_BLOCKS] | None = None
    tools: Items[Tool] | None = Field(None, max_length=128)
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None

    cache_control: Object | None = Field(None, description="Ignored.")
    context_management: Object | None = Field(None, description="Ignored.")
    speed: str | None = Field(None, description="Ignored.")

    @property
    def shows_thinking(self) -> bool:
        thinking = self.thinking
        return bool(thinking and thinking.type != "disabled" and thinking.display != "omitted")


class MessageBody(CountBody, Options):
    """Anthropic's parameters for a message, and the queue's options."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"max_tokens": 100, "messages": [{"role": "user", "content": "Hi"}]}]
        }
    )

    max_tokens: TokenCount
    stop_sequences: Items[Stop] | None = Field(None, max_length=16)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=0, lt=2**31)
    stream: bool | None = Field(None, description="Reply with server-sent events.")

    diagnostics: Object | None = Field(None, description="Ignored.")
    inference_geo: str | None = Field(None, description="Ignored.")
    service_tier: str | None = Field(None, description="Ignored.")


class BatchItem(Strict):
    """One request of a message batch."""

    custom_id: Label
    params: MessageBody


class BatchBody(Strict):
    """The requests of a message batch."""

    requests: list[BatchItem] = Field(description="Up to 100,000, each with its own `custom_id`.")
