"""Validate the body of a request to /v1/responses.

These models accept only what a chat engine can serve. Items and their content allow unknown fields,
since clients send output back with fields of their own.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from queue_service.protocol.body_fields import (
    Decoding,
    Items,
    Object,
    Open,
    Strict,
    Text,
    TokenCount,
    check_template_kwargs,
    count_parts,
)
from queue_service.protocol.limits import MAX_MESSAGES


def unsupported(reason: str) -> BeforeValidator:
    """A validator that refuses an OpenAI field which the service can't support."""

    def refuse(value: Any) -> None:
        if value is not None:
            raise ValueError(f"is not supported: {reason}")

    return BeforeValidator(refuse)


def _by_type(refusal: str, default: str | None = None) -> Discriminator:
    def tag(value: Any) -> str:
        # In angle brackets, so that an error's path never mistakes a tag for a key.
        return f"<{value.get('type') or default}>" if isinstance(value, dict) else ""

    return Discriminator(tag, custom_error_type="unsupported_type", custom_error_message=refusal)


class TextContent(Open):
    """Text in a message."""

    type: Literal["input_text", "output_text"]
    text: str


class RefusalContent(Open):
    """A refusal in an earlier answer."""

    type: Literal["refusal"]
    refusal: str


class ImageContent(Open):
    """An image in a user's message."""

    type: Literal["input_image"]
    file_id: Annotated[None, unsupported("give `image_url`, which may be a data: URL")] = None
    image_url: Text
    detail: Literal["auto", "low", "high", "original"] | None = None


_Content = Annotated[
    Annotated[TextContent, Tag("<input_text>")]
    | Annotated[TextContent, Tag("<output_text>")]
    | Annotated[RefusalContent, Tag("<refusal>")]
    | Annotated[ImageContent, Tag("<input_image>")],
    _by_type("`type` must be input_text, input_image, output_text or refusal"),
]


class _Item(Open):
    id: str | None = None


class MessageItem(_Item):
    """A message in the input."""

    type: Literal["message"] | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[_Content]

    @model_validator(mode="after")
    def _check_images(self) -> Self:
        parts = self.content if isinstance(self.content, list) else ()
        if self.role != "user" and any(isinstance(part, ImageContent) for part in parts):
            raise ValueError("only a user's message can hold an image")
        return self


class FunctionCallItem(_Item):
    """A function call that the model made earlier."""

    type: Literal["function_call"]
    call_id: Text
    name: Text
    arguments: str


class FunctionOutputItem(_Item):
    """The result of a function call."""

    type: Literal["function_call_output"]
    call_id: Text
    output: str | Items[_Content]


class ReasoningItem(_Item):
    """Earlier reasoning. It is accepted, but not sent to the engine."""

    type: Literal["reasoning"]


_InputItem = Annotated[
    Annotated[MessageItem, Tag("<message>")]
    | Annotated[FunctionCallItem, Tag("<function_call>")]
    | Annotated[FunctionOutputItem, Tag("<function_call_output>")]
    | Annotated[ReasoningItem, Tag("<reasoning>")],
    _by_type("`type` must be message, function_call, function_call_output or reasoning", "message"),
]


def _count_parts(items: Any) -> Any:
    if isinstance(items, list):
        keys = ("content", "output")
        count_parts(item.get(key) for item in items if isinstance(item, dict) for key in keys)
    return items


Input = Annotated[
    Annotated[str, Field(min_length=1), Tag("<text>")]
    | Annotated[Items[_InputItem], Field(min_length=1, max_length=MAX_MESSAGES), Tag("<items>")],
    Discriminator(lambda value: "<items>" if isinstance(value, list) else "<text>"),
    BeforeValidator(_count_parts),
]


def _only_functions(tool: Any) -> Any:
    if isinstance(tool, dict) and tool.get("type") != "function":
        raise ValueError("`type` must be function, since the service hosts no tools")
    return tool


class FunctionTool(Strict):
    """A function that the model may call."""

    type: Literal["function"]
    name: Text
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class NamedFunction(Strict):
    """A reference to one of the functions in `tools`."""

    type: Literal["function"]
    name: Text


class AllowedTools(Strict):
    """Restricts the model to some of the functions in `tools`."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[NamedFunction] = Field(min_length=1, max_length=128)


Tools = Annotated[
    Items[Annotated[FunctionTool, BeforeValidator(_only_functions)]], Field(max_length=128)
]
ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("<mode>")]
    | Annotated[NamedFunction, Tag("<function>")]
    | Annotated[AllowedTools, Tag("<allowed_tools>")],
    Discriminator(
        lambda choice: f"<{choice.get('type') if isinstance(choice, dict) else 'mode'}>",
        custom_error_type="unsupported_type",
        custom_error_message="`type` must be function or allowed_tools",
    ),
]


class PlainFormat(Strict):
    """An answer as text, or as any JSON object."""

    type: Literal["text", "json_object"]


class SchemaFormat(Open):
    """An answer as JSON that matches a schema."""

    type: Literal["json_schema"]
    name: Text
    json_schema: dict[str, Any] = Field(alias="schema")
    description: str | None = None
    strict: bool | None = None


_Format = Annotated[
    Annotated[PlainFormat, Tag("<text>")]
    | Annotated[PlainFormat, Tag("<json_object>")]
    | Annotated[SchemaFormat, Tag("<json_schema>")],
    _by_type("`type` must be text, json_object or json_schema"),
]


class TextOptions(Strict):
    """The format and length of the answer."""

    format: _Format | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningOptions(Strict):
    """How much the model reasons before it answers."""

    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    summary: Literal["auto", "concise", "detailed"] | None = Field(None, description="Ignored.")


class BackgroundOptions(Strict):
    """How long a background response may take before it expires."""

    completion_window: Literal["soonest", "2h", "8h"] | None = None


LOGPROBS = "message.output_text.logprobs"

_Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16, fail_fast=True),
]
_Included = Literal[
    "message.output_text.logprobs", "message.input_image.image_url", "reasoning.encrypted_content"
]
_FOR_CHAT_NAME = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
_ON_THE_ROUTE = "only POST /v1/responses takes it. Here, put the earlier turns in `input`"


class ResponseBody(Decoding):
    """The body of a request to /v1/responses."""

    # These come first, so that their error is reported rather than a missing `input`.
    previous_response_id: Annotated[None, unsupported(_ON_THE_ROUTE)] = None
    conversation: Annotated[None, unsupported("use `previous_response_id`")] = None
    prompt: Annotated[
        None, unsupported("no prompts are stored. Give `instructions` and `input`")
    ] = None
    context_management: Annotated[None, unsupported("input is never compacted")] = None
    moderation: Annotated[None, unsupported("the service has no moderation model")] = None

    input: Input
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    tools: Tools | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: Items[_Included] | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    truncation: Literal["disabled"] | None = None
    metadata: _Metadata | None = None
    store: bool | None = None
    background: bool | None = None
    background_options: BackgroundOptions | None = None
    max_tool_calls: int | None = Field(None, ge=0, description="Ignored: it limits hosted tools.")
    service_tier: str | None = Field(None, description="Ignored.")
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = Field(None, description="Ignored.")
    prompt_cache_options: Object | None = Field(None, description="Ignored.")

    # Extensions to OpenAI's parameters.
    chat_template_kwargs: Object | None = None
    expanded_from: str | None = Field(
        None,
        max_length=64,
        description="The response whose turns `input` begins with. Only echoed.",
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_chat_names(cls, data: Any) -> Any:
        for name, own in _FOR_CHAT_NAME.items():
            if isinstance(data, dict) and name in data:
                raise ValueError(f"`{name}` is a chat parameter. A response takes `{own}`")
        return data

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        check_template_kwargs(self.chat_template_kwargs or {})
        names = {tool.name for tool in self.tools or ()}
        if not names.issuperset(_named_in(self.tool_choice)):
            raise ValueError("`tool_choice` names a function that is not in `tools`")
        if self.tool_choice == "required" and not names:
            raise ValueError("`tool_choice` requires a call, but there are no `tools`")
        if all(isinstance(item, ReasoningItem) for item in self.input):
            raise ValueError("`input` holds nothing but reasoning")
        return self


def _named_in(choice: Any) -> list[str]:
    chosen = choice.tools if isinstance(choice, AllowedTools) else [choice]
    return [tool.name for tool in chosen if isinstance(tool, NamedFunction)]
