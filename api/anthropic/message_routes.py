"""The routes that create a message and count its tokens. Each is a synchronous chat."""

from fastapi import APIRouter, Request, Response

from queue_service.api.anthropic import from_chat, to_chat
from queue_service.api.anthropic.errors import ERROR_REPLIES
from queue_service.api.anthropic.events import MessageStream
from queue_service.api.anthropic.schemas import CountBody, MessageBody
from queue_service.api.auth.callers import Tenant
from queue_service.api.http import sse
from queue_service.api.http.incoming import IdempotencyKey, header_bytes, openapi_body, read_json
from queue_service.api.http.replies import reply
from queue_service.api.openai import sync_calls, sync_streams
from queue_service.api.services import ServicesDep
from queue_service.base import memory
from queue_service.protocol.envelope import RefusedError, with_header_key
from queue_service.protocol.usage import Usage

router = APIRouter(prefix="/v1/messages", tags=["Anthropic's API"], responses=ERROR_REPLIES)


@router.post(
    "",
    responses={200: {"content": {sse.EventStream.media_type: {}}}},
    openapi_extra=openapi_body(MessageBody),
)
async def create_message(
    request: Request, services: ServicesDep, tenant: Tenant, idempotency_key: IdempotencyKey = None
) -> Response:
    """Create a message.

    Compatible with Anthropic. The call waits until the request has run, or streams the answer if
    `stream` is true.
    """
    asked = await read_json(request, MessageBody)
    is_streamed, with_thinking = asked.stream, asked.shows_thinking
    envelope = with_header_key(to_chat.message_envelope(asked), header_bytes(idempotency_key))
    call = await sync_calls.submit(services, request, tenant, envelope)
    del asked, envelope  # They may be megabytes, and the call may wait for an hour.
    memory.release("body")
    try:
        if is_streamed:
            return await sync_streams.stream(call, MessageStream(with_thinking))
        status = await call.final_status()
        outcome = from_chat.outcome(sync_calls.response_of(status), with_thinking=with_thinking)
    except RefusedError as refusal:
        return call.refused(refusal)
    return reply(
        from_chat.empty_message(status["id"], status["model"]) | outcome, 200, call.headers
    )


@router.post("/count_tokens", openapi_extra=openapi_body(CountBody))
async def count_tokens(request: Request, services: ServicesDep, tenant: Tenant) -> Response:
    """Count a message's tokens.

    Compatible with Anthropic. It runs as a request for one token, so it waits its turn and counts
    as usage.
    """
    envelope = to_chat.count_envelope(await read_json(request, CountBody))
    call = await sync_calls.submit(services, request, tenant, envelope)
    del envelope
    memory.release("body")
    try:
        response = sync_calls.response_of(await call.final_status())
    except RefusedError as refusal:
        return call.refused(refusal)
    return reply({"input_tokens": Usage.of(response).input_tokens}, 200, call.headers)
