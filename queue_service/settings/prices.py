"""What a model's tokens cost."""

from typing import Annotated

from pydantic import Field

from queue_service.base.validation import Document

_Amount = Annotated[float, Field(ge=0, le=1e9)]


class Price(Document):
    """For a million tokens, in any one currency."""

    input: _Amount = 0
    cached_input: _Amount | None = None
    output: _Amount = 0
