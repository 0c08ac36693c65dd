"""How chat messages become a prompt, for a model whose own chat template is missing or wrong."""

from string import Formatter
from typing import Annotated, Self

from pydantic import Field, model_validator

from queue_service.base import wording
from queue_service.base.validation import Document

_Text = Annotated[str, Field(max_length=8192)]


class PromptFormat(Document):
    """RayLLM's format, with its meaning."""

    system: _Text
    user: _Text
    assistant: _Text
    trailing_assistant: _Text = ""
    default_system_message: _Text = ""
    system_in_user: bool = False
    add_system_tags_even_if_message_is_empty: bool = False
    strip_whitespace: bool = True

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        _check("system", self.system, ["instruction"])
        _check("assistant", self.assistant, ["instruction"])
        _check("user", self.user, ["instruction", *["system"] * self.system_in_user])
        return self


def _check(role: str, text: str, needed: list[str]) -> None:
    try:
        fields = [field for _, *field in Formatter().parse(text) if field[0] is not None]
    except ValueError:
        raise ValueError(f"{role} has a lone brace: write {{{{ or }}}} for one") from None
    for name, *extras in fields:
        if name == "system" and role == "user" and name not in needed:
            raise ValueError("user holds {system}, which needs system_in_user: true")
        if name not in needed or any(extras):
            raise ValueError(
                f"{role} can't fill in the field {wording.quoted(name)}: write a plain "
                "{instruction}, and {{ or }} for a brace"
            )
    for name in needed:
        if name not in (field[0] for field in fields):
            raise ValueError(f"{role} must hold {{{name}}}")
