"""The parts of a Responses body that a chat engine can honour. These models only check.

Items and their content are open, since clients send output back with fields of their own.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from queue_service.body_fields import Items, Open, Strict, Text, count_parts
from queue_service.limits import MAX_MESSAGES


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


class TextContent(Open):
    type: Literal["input_text", "output_text"]
    text: str


class RefusalContent(Open):
    type: Literal["refusal"]
    refusal: str


class ImageContent(Open):
    type: Literal["input_image"]
    file_id: Annotated[None, absent("give `image_url`, which may be a data: URL")] = None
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
    type: Literal["function_call"]
    call_id: Text
    name: Text
    arguments: str


class FunctionOutputItem(_Item):
    type: Literal["function_call_output"]
    call_id: Text
    output: str | Items[_Content]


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
    type: Literal["function"]
    name: Text
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class NamedFunction(Strict):
    type: Literal["function"]
    name: Text


class AllowedTools(Strict):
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
    type: Literal["text", "json_object"]


class SchemaFormat(Open):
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
    format: _Format | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningOptions(Strict):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    summary: Literal["auto", "concise", "detailed"] | None = Field(None, description="Ignored.")


class BackgroundOptions(Strict):
    completion_window: Literal["soonest", "2h", "8h"] | None = None
