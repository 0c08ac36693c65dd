"""How chat messages become a prompt, for a model whose own chat template is missing or wrong."""

from string import Formatter
from typing import Annotated, Self

from pydantic import Field, model_validator

from queue_service.base import wording
from queue_service.base.validation import Document

_Text = Annotated[str, Field(max_length=8192)]


class PromptFormat(Document):
    """How chat messages become a prompt. The keys mean the same as in RayLLM."""

    system: _Text
    """The format of a system message, with its text at `{instruction}`. Write `{{` for a brace."""
    user: _Text
    """The format of a user message."""
    assistant: _Text
    """The format of an assistant message."""
    trailing_assistant: _Text = ""
    """Text that ends the prompt."""
    default_system_message: _Text = ""
    """The system message of a chat that has none."""
    system_in_user: bool = False
    """Put the formatted system message at `{system}` in the first user message."""
    add_system_tags_even_if_message_is_empty: bool = False
    """Write `system` even when there is no system message."""
    strip_whitespace: bool = True
    """Trim each message, except a system message that goes inside the user's."""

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
