"""The routes that wait for the queue to run a request: OpenAI's, and vLLM's for scoring."""

from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from queue_service.api.auth.callers import Tenant
from queue_service.api.http import sse
from queue_service.api.http.incoming import IdempotencyKey, header_bytes, openapi_body, read_body
from queue_service.api.http.replies import reply
from queue_service.api.openai import sync_calls, sync_streams
from queue_service.api.openai.chunks import StreamOptions, identity
from queue_service.api.openai.sync_calls import SyncCall
from queue_service.api.services import Services, ServicesDep
from queue_service.base import memory
from queue_service.protocol import bodies
from queue_service.protocol.bodies import CHAT, COMPLETIONS, EMBEDDINGS, POOLING, RERANK, SCORE
from queue_service.protocol.body_fields import Object
from queue_service.protocol.envelope import Options, RefusedError, parse_json


class _Streamable(Options):
    stream: bool | None = Field(None, description="Reply with server-sent events.")
    stream_options: Object | None = Field(
        None, description="`include_usage: true` adds a last chunk with the usage."
    )


class ChatCall(_Streamable, bodies.ChatBody):
    """OpenAI's chat parameters, and the queue's options."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hi"}]}]}
    )


class CompletionCall(_Streamable, bodies.CompletionBody):
    """OpenAI's completion parameters, and the queue's options."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Once upon a time"}]})


class EmbeddingCall(Options, bodies.EmbeddingBody):
    """OpenAI's embedding parameters, and the queue's options."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "Hi"}]})


class RerankCall(Options, bodies.RerankBody):
    """vLLM's reranking parameters, and the queue's options."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"query": "A pet", "documents": ["A cat", "A tax"]}]}
    )


class ScoreCall(Options, bodies.ScoreBody):
    """vLLM's scoring parameters, and the queue's options."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"queries": "A pet", "documents": ["A cat", "A tax"]}]}
    )


class _Answer(BaseModel):
    """The engine's response. Fields that are not listed here are passed through."""

    model_config = ConfigDict(extra="allow")

    model: str
    usage: Object | None = None


class Completion(_Answer):
    """A chat completion or a text completion, in OpenAI's format."""

    id: str
    object: Literal["chat.completion", "text_completion"]
    created: int
    choices: list[Object]


class Embeddings(_Answer):
    """Embeddings, in OpenAI's format."""

    object: Literal["list"]
    data: list[Object]


class Ranking(_Answer):
    """Documents in order of relevance, in vLLM's format."""

    id: str
    results: list[Object] = Field(
        description="The best first, each with `index`, `document` and `relevance_score`."
    )


class Scores(_Answer):
    """The scores of pairs of texts, in vLLM's format."""

    id: str
    object: Literal["list"]
    created: int
    data: list[Object] = Field(description="In the documents' order, with `index` and `score`.")


router = APIRouter(tags=["synchronous calls"])

_COMPLETION: dict[str, Any] = {
    "response_model": Completion,
    "responses": {200: {"content": {sse.EventStream.media_type: {}}}},
}


@router.post(CHAT, **_COMPLETION, openapi_extra=openapi_body(ChatCall))
async def create_chat_completion(
    request: Request, services: ServicesDep, tenant: Tenant, idempotency_key: IdempotencyKey = None
) -> Response:
    """Create a chat completion.

    Compatible with OpenAI. The call waits until the request has run, or streams the answer if
    `stream` is true.
    """
    return await _serve(CHAT, request, services, tenant, idempotency_key)


@router.post(COMPLETIONS, **_COMPLETION, openapi_extra=openapi_body(CompletionCall))
async def create_completion(
    request: Request, services: ServicesDep, tenant: Tenant, idempotency_key: IdempotencyKey = None
) -> Response:
    """Create a text completion.

    Compatible with OpenAI. The call waits until the request has run, or streams the answer if
    `stream` is true.
    """
    return await _serve(COMPLETIONS, request, services, tenant, idempotency_key)


@router.post(
    EMBEDDINGS,
    response_model=Embeddings,
    openapi_extra=openapi_body(EmbeddingCall),
)
async def create_embeddings(
    request: Request, services: ServicesDep, tenant: Tenant, idempotency_key: IdempotencyKey = None
) -> Response:
    """Create embeddings.

    Compatible with OpenAI. The call waits until the request has run.
    """
    return await _serve(EMBEDDINGS, request, services, tenant, idempotency_key)


@router.post("/rerank", include_in_schema=False)
@router.post("/v2/rerank", include_in_schema=False)
@router.post(RERANK, response_model=Ranking, openapi_extra=openapi_body(RerankCall))
async def rerank(
    request: Request, services: ServicesDep, tenant: Tenant, idempotency_key: IdempotencyKey = None
) -> Response:
    """Rank documents by their relevance to a query.

    Compatible with vLLM, and also served at `/rerank` and `/v2/rerank`. The call waits until the
    request has run.
    """
    return await _serve(RERANK, request, services, tenant, idempotency_key)


@router.post("/score", include_in_schema=False)
@router.post(SCORE, response_model=Scores, openapi_extra=openapi_body(ScoreCall))
async def score(
    request: Request, services: ServicesDep, tenant: Tenant, idempotency_key: IdempotencyKey = None
) -> Response:
    """Score pairs of a query and a document.

    Compatible with vLLM, and also served at `/score`. The call waits until the request has run.
    """
    return await _serve(SCORE, request, services, tenant, idempotency_key)


async def _serve(
    url: str, request: Request, services: Services, tenant: str, key: str | None
) -> Response:
    envelope = sync_calls.to_envelope(url, parse_json(await read_body(request)), header_bytes(key))
    streaming = StreamOptions.from_body(envelope["body"])
    call = await sync_calls.submit(services, request, tenant, envelope)
    del envelope  # It may be megabytes, and the call may wait for an hour.
    memory.release("body")
    try:
        return await (sync_streams.stream(call, streaming) if streaming else _answer(call))
    except RefusedError as refusal:
        return call.refused(refusal)


async def _answer(call: SyncCall) -> Response:
    status = await call.final_status()
    names = {} if call.url in POOLING else identity(call.url, status)
    return reply(sync_calls.response_of(status) | names, 200, call.headers)
