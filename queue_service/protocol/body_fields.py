"""The fields that several of OpenAI's bodies share."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from queue_service.base.validation import Document
from queue_service.protocol.limits import MAX_CONTENT_PARTS

MAX_INPUTS = 2048
_FALSE_WORDS = ("false", "no", "off", "0")

T = TypeVar("T")

# Without fail_fast, each bad item of a long list would cost a kilobyte of error.
Items = Annotated[list[T], Field(fail_fast=True)]
TokenCount = Annotated[int, Field(ge=1, le=100_000_000)]
TokenLimit = Annotated[int, Field(ge=-1, le=100_000_000)]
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


def _refuse_zero(count: int) -> int:
    if count == 0:
        raise ValueError("must be the number of tokens to keep, or -1 for as many as fit")
    return count


class Strict(Document):
    """A model that refuses unknown fields and converts no types."""

    model_config = ConfigDict(strict=True)
    key_kind: ClassVar[str] = "field"


class Open(BaseModel):
    """A model that allows unknown fields, since they differ between models and clients."""

    model_config = ConfigDict(strict=True, extra="allow", defer_build=True)


class Body(Strict):
    """The fields that every endpoint's body has."""

    model: str | None = Field(
        None, description="The model's name. Optional if the service has a default."
    )
    user: str | None = None

    # vLLM's extensions to OpenAI's parameters.
    truncate_prompt_tokens: Annotated[TokenLimit, AfterValidator(_refuse_zero)] | None = None
    truncation_side: Literal["left", "right"] | None = None


class Decoding(Body):
    """The sampling parameters of every endpoint that generates text."""

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    stop: Stop | Annotated[Items[Stop], Field(max_length=16)] | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: LogitBias | None = None
    stream: bool | None = Field(None, description="Ignored.")
    stream_options: Object | None = Field(None, description="Ignored.")

    # vLLM's extensions to OpenAI's parameters.
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0, le=100)
    min_tokens: int | None = Field(None, ge=0, le=100_000_000)
    ignore_eos: bool | None = None
    stop_token_ids: Items[TokenId] | None = Field(None, max_length=64)
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    bad_words: Items[Stop] | None = Field(None, max_length=128)
    allowed_token_ids: Annotated[TokenIds, Field(max_length=1024)] | None = None
    structured_outputs: Object | None = None


def count_parts(contents: Iterable[Any]) -> None:
    """Limit the number of content parts before the slow step of validating each one."""
    if (parts := sum(len(c) for c in contents if isinstance(c, list))) > MAX_CONTENT_PARTS:
        raise ValueError(f"has {parts:,} content parts, over the limit of {MAX_CONTENT_PARTS:,}")


def check_template_kwargs(kwargs: Object) -> None:
    if "chat_template" in kwargs:
        raise ValueError("chat_template_kwargs can't replace the model's chat_template")
    for switch in ("enable_thinking", "thinking"):
        if isinstance(word := kwargs.get(switch), str) and word.lower() in _FALSE_WORDS:
            raise ValueError(
                f"chat_template_kwargs.{switch} is the text {word!r}, which a chat template takes "
                "as true. Write false, with no quotes"
            )
