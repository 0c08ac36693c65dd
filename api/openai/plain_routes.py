"""OpenAI's chat, completion and embedding calls, which wait on the queue."""

from typing import Any

from fastapi import APIRouter, Request, Response

from queue_service import memory
from queue_service.api import sse
from queue_service.api.auth import Tenant
from queue_service.api.incoming import IdempotencyKey, as_sent, body_of, read_body
from queue_service.api.openai import calls, chunks, plain_schemas, plain_streams
from queue_service.api.openai.calls import Call
from queue_service.api.openai.plain_streams import Streaming
from queue_service.api.replies import reply
from queue_service.api.services import Services, Using
from queue_service.bodies import CHAT, COMPLETIONS, EMBEDDINGS
from queue_service.envelope import RefusedError, parse_json

router = APIRouter(tags=["plain calls"])

_COMPLETION: dict[str, Any] = {
    "response_model": plain_schemas.Completion,
    "responses": {200: {"content": {sse.EventStream.media_type: {}}}},
}


@router.post(CHAT, **_COMPLETION, openapi_extra=body_of(plain_schemas.ChatCall))
async def create_chat_completion(
    request: Request, services: Using, tenant: Tenant, idempotency_key: IdempotencyKey = None
) -> Response:
    """As OpenAI's. The reply is held until the queue has run the request."""
    return await _serve(CHAT, request, services, tenant, idempotency_key)


@router.post(COMPLETIONS, **_COMPLETION, openapi_extra=body_of(plain_schemas.CompletionCall))
async def create_completion(
    request: Request, services: Using, tenant: Tenant, idempotency_key: IdempotencyKey = None
) -> Response:
    """As OpenAI's. The reply is held until the queue has run the request."""
    return await _serve(COMPLETIONS, request, services, tenant, idempotency_key)


@router.post(
    EMBEDDINGS,
    response_model=plain_schemas.Embeddings,
    openapi_extra=body_of(plain_schemas.EmbeddingCall),
)
async def create_embeddings(
    request: Request, services: Using, tenant: Tenant, idempotency_key: IdempotencyKey = None
) -> Response:
    """As OpenAI's. The reply is held until the queue has run the request."""
    return await _serve(EMBEDDINGS, request, services, tenant, idempotency_key)


async def _serve(
    url: str, request: Request, services: Services, tenant: str, key: str | None
) -> Response:
    envelope = calls.to_envelope(url, parse_json(await read_body(request)), as_sent(key))
    streaming = Streaming.asked_in(envelope["body"])
    call = await calls.submit(services, request, tenant, envelope)
    del envelope  # It may be megabytes, and the wait an hour.
    memory.release("body")
    try:
        return await (plain_streams.stream(call, streaming) if streaming else _answer(call))
    except RefusedError as refusal:
        return call.refused(refusal)


async def _answer(call: Call) -> Response:
    status = await call.final_status()
    identity = {} if call.url == EMBEDDINGS else chunks.identity(call.url, status)
    return reply(calls.response_of(status) | identity, 200, call.headers)
