"""The body of a request to /v1/responses. This model only checks."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from queue_service.body_fields import Decoding, Items, Object, TokenCount, check_template_kwargs
from queue_service.responses import parts
from queue_service.responses.parts import absent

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
    # These come first, so that they are named before the `input` that they would stand for.
    previous_response_id: Annotated[None, absent(_ON_THE_ROUTE)] = None
    conversation: Annotated[None, absent("use `previous_response_id`")] = None
    prompt: Annotated[None, absent("no prompts are stored. Give `instructions` and `input`")] = None
    context_management: Annotated[None, absent("input is never compacted")] = None
    moderation: Annotated[None, absent("the service has no moderation model")] = None

    input: parts.Input
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    tools: parts.Tools | None = None
    tool_choice: parts.ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: parts.TextOptions | None = None
    reasoning: parts.ReasoningOptions | None = None
    include: Items[_Included] | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    truncation: Literal["disabled"] | None = None
    metadata: _Metadata | None = None
    store: bool | None = None
    background: bool | None = None
    background_options: parts.BackgroundOptions | None = None
    max_tool_calls: int | None = Field(None, ge=0, description="Ignored: it limits hosted tools.")
    service_tier: str | None = Field(None, description="Ignored.")
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = Field(None, description="Ignored.")
    prompt_cache_options: Object | None = Field(None, description="Ignored.")

    # Beyond OpenAI.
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
                raise ValueError(f"`{name}` is chat's name. A response takes `{own}`")
        return data

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        check_template_kwargs(self.chat_template_kwargs or {})
        names = {tool.name for tool in self.tools or ()}
        if not names.issuperset(_named_in(self.tool_choice)):
            raise ValueError("`tool_choice` names a function that is not in `tools`")
        if self.tool_choice == "required" and not names:
            raise ValueError("`tool_choice` requires a call, but there are no `tools`")
        if all(isinstance(item, parts.ReasoningItem) for item in self.input):
            raise ValueError("`input` holds nothing but reasoning")
        return self


def _named_in(choice: Any) -> list[str]:
    chosen = choice.tools if isinstance(choice, parts.AllowedTools) else [choice]
    return [tool.name for tool in chosen if isinstance(tool, parts.NamedFunction)]
