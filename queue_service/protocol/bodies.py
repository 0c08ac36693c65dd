"""The OpenAI bodies that a request may carry.

These models only validate: the engine gets the sender's own JSON, in its own key order. They are
also the allowlist for engine parameters, since tenants share engines.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from queue_service.protocol import scoring
from queue_service.protocol.body_fields import (
    MAX_INPUTS,
    Body,
    Decoding,
    Inputs,
    Items,
    Object,
    Open,
    Strict,
    TokenCount,
    check_template_kwargs,
    count_parts,
)
from queue_service.protocol.limits import MAX_MESSAGES
from queue_service.protocol.responses.body import ResponseBody

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
RESPONSES = "/v1/responses"
RERANK = "/v1/rerank"
SCORE = "/v1/score"

SCORING = (RERANK, SCORE)
POOLING = (EMBEDDINGS, *SCORING)
"""The endpoints that generate no text."""


class ContentPart(Open):
    """One part of a message's content, such as text or an image."""

    type: str
    text: str | None = None

    @model_validator(mode="after")
    def _check_text(self) -> Self:
        if self.type == "text" and self.text is None:
            raise ValueError("a part of type 'text' needs `text`")
        return self


class Message(Open):
    """A chat message."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Items[ContentPart] | None = None

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs `content`")
        return self


class ResponseFormat(Open):
    """The format that the answer must have."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Object | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("the type 'json_schema' needs `json_schema`")
        return self


class _Sampling(Decoding):
    n: int | None = Field(None, ge=1, le=128)
    response_format: ResponseFormat | None = None


class ChatParameters(_Sampling):
    """The parameters of a chat, apart from its messages."""

    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tools: Items[Object] | None = Field(None, max_length=128)
    tool_choice: str | Object | None = None
    parallel_tool_calls: bool | None = None
    functions: Items[Object] | None = Field(None, max_length=128)
    function_call: str | Object | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None
    modalities: Items[str] | None = None
    audio: Object | None = None
    prediction: Object | None = None
    web_search_options: Object | None = None
    service_tier: str | None = None
    store: bool | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: Object | None = None

    # vLLM's extensions to OpenAI's parameters.
    chat_template_kwargs: Object | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    include_reasoning: bool | None = None
    thinking_token_budget: int | None = Field(None, ge=0, le=100_000_000)

    @model_validator(mode="after")
    def _check_template_kwargs(self) -> Self:
        check_template_kwargs(self.chat_template_kwargs or {})
        return self


def _count_parts(messages: Any) -> Any:
    if isinstance(messages, list):
        count_parts(message.get("content") for message in messages if isinstance(message, dict))
    return messages


Messages = Annotated[
    Items[Message], Field(min_length=1, max_length=MAX_MESSAGES), BeforeValidator(_count_parts)
]


class ChatBody(ChatParameters):
    """The body of a request to /v1/chat/completions."""

    messages: Messages
    metadata: Object | None = None


class CompletionBody(_Sampling):
    """The body of a request to /v1/completions."""

    prompt: Inputs
    max_tokens: int | None = Field(None, ge=0, le=100_000_000)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool | None = None
    suffix: str | None = None
    best_of: int | None = Field(None, ge=1, le=20)

    @model_validator(mode="after")
    def _check_output(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("`max_tokens` of 0 gives nothing, unless `echo` is true")
        return self


class EmbeddingBody(Body):
    """The body of a request to /v1/embeddings."""

    input: Inputs
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, ge=1, le=1_000_000)


class Multimodal(Strict):
    """A query or a document that has the parts of a chat message, such as images."""

    content: Items[ContentPart] = Field(min_length=1)


_Scored = str | Multimodal
_ScoredInputs = _Scored | Annotated[Items[_Scored], Field(min_length=1, max_length=MAX_INPUTS)]
_MaxTokens = Annotated[int, Field(ge=0, le=100_000_000)]


class _Scoring(Body):
    max_tokens_per_query: _MaxTokens | None = Field(
        None, description="Keep only so many tokens of each query. 0 keeps all."
    )
    max_tokens_per_doc: _MaxTokens | None = Field(
        None, description="Keep only so many tokens of each document. 0 keeps all."
    )
    use_activation: bool | None = Field(
        None, description="`false` gives a cross-encoder's raw logits."
    )
    instruction: str | None = Field(None, description="The task, for a model's scoring template.")
    chat_template_kwargs: Object | None = None

    @model_validator(mode="before")
    @classmethod
    def _limit_parts(cls, data: Any) -> Any:
        if isinstance(data, dict):
            _count_parts(scoring.inputs(data))
        return data

    @model_validator(mode="after")
    def _check_template_kwargs(self) -> Self:
        check_template_kwargs(self.chat_template_kwargs or {})
        return self


class RerankBody(_Scoring):
    """The body of a request to /v1/rerank."""

    query: _Scored
    documents: _ScoredInputs
    top_n: int | None = Field(
        None, ge=0, lt=2**31, description="Return only the best so many. 0 returns all."
    )
    return_documents: bool | None = Field(
        None, description="`false` leaves the documents out of the results."
    )


class ScoreBody(_Scoring):
    """The body of a request to /v1/score."""

    queries: _ScoredInputs | None = Field(None, description="One, or one for each document.")
    documents: _ScoredInputs | None = None
    items: _ScoredInputs | None = Field(None, description="Another name for `documents`.")
    text_1: _ScoredInputs | None = Field(None, description="With `text_2`, other names for both.")
    text_2: _ScoredInputs | None = None
    data_1: _ScoredInputs | None = Field(None, description="With `data_2`, other names for both.")
    data_2: _ScoredInputs | None = None

    @model_validator(mode="after")
    def _check_sides(self) -> Self:
        sides = {name: getattr(self, name) for names in scoring.SCORE_NAMES for name in names}
        given = {name: value for name, value in sides.items() if value is not None}
        if len(given) != 2 or not (names := scoring.names_in(given)):
            choices = "; ".join(
                f"`{first}` and `{second}`" for first, second in scoring.SCORE_NAMES
            )
            raise ValueError(f"needs exactly one of these pairs of fields: {choices}")
        queries, documents = map(len, scoring.sides(given))
        if queries not in (1, documents):
            raise ValueError(
                f"`{names[0]}` has {queries} items and `{names[1]}` has {documents}. Give one "
                "query, or one for each document"
            )
        return self


BODIES: dict[str, type[Body]] = {
    CHAT: ChatBody,
    COMPLETIONS: CompletionBody,
    EMBEDDINGS: EmbeddingBody,
    RESPONSES: ResponseBody,
    RERANK: RerankBody,
    SCORE: ScoreBody,
}


def endpoint_of(url: str) -> str:
    """The service's name for a `url`. `vllm run-batch` takes any that ends in /rerank or /score."""
    return next((known for known in SCORING if url.endswith(known.removeprefix("/v1"))), url)
