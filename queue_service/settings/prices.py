"""What a model's tokens cost."""

from typing import Annotated

from pydantic import Field

from queue_service.base.validation import Document

_Amount = Annotated[float, Field(ge=0, le=1e9)]


class Price(Document):
    """The price of a million tokens of one model, in any one currency."""

    input: _Amount = 0
    """The price of prompt tokens."""
    cached_input: _Amount | None = None
    """The price of prompt tokens that came from the prefix cache. If unset, `input`."""
    output: _Amount = 0
    """The price of generated tokens."""
