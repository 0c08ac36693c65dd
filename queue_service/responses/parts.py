"""The parts of a Responses body that a chat engine can honour. These models only check.

Items and their content are open, since clients send output back with fields of their own.
"""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    model_validator,
)

from queue_service.limits import MAX_CONTENT_PARTS, MAX_MESSAGES
from queue_service.validation import Document

T = TypeVar("T")

_Many = Annotated[list[T], Field(fail_fast=True)]
_Name = Annotated[str, Field(min_length=1)]


def absent(reason: str) -> BeforeValidator:
    """For a field of OpenAI's that can't be honoured, whose type is then None."""

    def refuse(value: Any) -> None:
        if value is not None:
            raise ValueError(f"is not supported: {reason}")

    return BeforeValidator(refuse)


def _by_type(refusal: str, default: str | None = None) -> Discriminator:
    def tag(value: Any) -> str:
        # In brackets, so that an error's place never takes a tag for a key.
        return f"<{value.get('type') or default}>" if isinstance(value, dict) else ""

    return Discriminator(tag, custom_error_type="unsupported_type", custom_error_message=refusal)


class _Open(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", defer_build=True)


class _Closed(Document):
    model_config = ConfigDict(strict=True)
    key_kind: ClassVar[str] = "field"


class TextContent(_Open):
    type: Literal["input_text", "output_text"]
    text: str


class RefusalContent(_Open):
    type: Literal["refusal"]
    refusal: str


class ImageContent(_Open):
    type: Literal["input_image"]
    file_id: Annotated[None, absent("give `image_url`, which may be a data: URL")] = None
    image_url: _Name
    detail: Literal["auto", "low", "high", "original"] | None = None


_Content = Annotated[
    Annotated[TextContent, Tag("<input_text>")]
    | Annotated[TextContent, Tag("<output_text>")]
    | Annotated[RefusalContent, Tag("<refusal>")]
    | Annotated[ImageContent, Tag("<input_image>")],
    _by_type("`type` must be input_text, input_image, output_text or refusal"),
]


class _Item(_Open):
    id: str | None = None


class MessageItem(_Item):
    type: Literal["message"] | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: str | _Many[_Content]

    @model_validator(mode="after")
    def _check_images(self) -> Self:
        parts = self.content if isinstance(self.content, list) else ()
        if self.role != "user" and any(isinstance(part, ImageContent) for part in parts):
            raise ValueError("only a user's message can hold an image")
        return self


class FunctionCallItem(_Item):
    type: Literal["function_call"]
    call_id: _Name
    name: _Name
    arguments: str


class FunctionOutputItem(_Item):
    type: Literal["function_call_output"]
    call_id: _Name
    output: str | _Many[_Content]


class ReasoningItem(_Item):
    type: Literal["reasoning"]


_InputItem = Annotated[
    Annotated[MessageItem, Tag("<message>")]
    | Annotated[FunctionCallItem, Tag("<function_call>")]
    | Annotated[FunctionOutputItem, Tag("<function_call_output>")]
    | Annotated[ReasoningItem, Tag("<reasoning>")],
    _by_type("`type` must be message, function_call, function_call_output or reasoning", "message"),
]


def _count_parts(items: Any) -> Any:
    """Before they are checked one by one, which is what takes the time."""
    if isinstance(items, list):
        contents = (
            x.get(key) for x in items if isinstance(x, dict) for key in ("content", "output")
        )
        if (parts := sum(len(c) for c in contents if isinstance(c, list))) > MAX_CONTENT_PARTS:
            limit = f"{MAX_CONTENT_PARTS:,}"
            raise ValueError(f"has {parts:,} content parts, over the limit of {limit}")
    return items


Input = Annotated[
    Annotated[str, Field(min_length=1), Tag("<text>")]
    | Annotated[_Many[_InputItem], Field(min_length=1, max_length=MAX_MESSAGES), Tag("<items>")],
    Discriminator(lambda value: "<items>" if isinstance(value, list) else "<text>"),
    BeforeValidator(_count_parts),
]


def _only_functions(tool: Any) -> Any:
    if isinstance(tool, dict) and tool.get("type") != "function":
        raise ValueError("`type` must be function, since the service hosts no tools")
    return tool


class FunctionTool(_Closed):
    type: Literal["function"]
    name: _Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class NamedFunction(_Closed):
    type: Literal["function"]
    name: _Name


class AllowedTools(_Closed):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: _Many[NamedFunction] = Field(min_length=1, max_length=128)


Tools = Annotated[
    _Many[Annotated[FunctionTool, BeforeValidator(_only_functions)]], Field(max_length=128)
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


class PlainFormat(_Closed):
    type: Literal["text", "json_object"]


class SchemaFormat(_Open):
    type: Literal["json_schema"]
    name: _Name
    json_schema: dict[str, Any] = Field(alias="schema")
    description: str | None = None
    strict: bool | None = None


_Format = Annotated[
    Annotated[PlainFormat, Tag("<text>")]
    | Annotated[PlainFormat, Tag("<json_object>")]
    | Annotated[SchemaFormat, Tag("<json_schema>")],
    _by_type("`type` must be text, json_object or json_schema"),
]


class TextOptions(_Closed):
    format: _Format | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningOptions(_Closed):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    summary: Literal["auto", "concise", "detailed"] | None = Field(None, description="Ignored.")


class BackgroundOptions(_Closed):
    completion_window: Literal["soonest", "2h", "8h"] | None = None
