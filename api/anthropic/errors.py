"""Give Anthropic's clients their errors in Anthropic's format."""

from typing import Literal

import orjson
from pydantic import BaseModel, Field
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from queue_service.protocol.body_fields import Object
from queue_service.protocol.failures import BUDGET_SPENT

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_CHAT_PARAMETERS = {
    "reasoning_effort": "output_config.effort",
    "response_format.json_schema.schema": "output_config.format.schema",
    "].function.parameters": "].input_schema",
}
"""Errors from the queue name the parameters of the chat, which the caller never wrote."""


class AnthropicErrorDetail(BaseModel):
    """An error, in Anthropic's format."""

    type: str
    message: str
    code: str = Field(description="The same as on the service's other routes.")


class AnthropicErrorReply(BaseModel):
    """The body of an error reply on Anthropic's routes."""

    type: Literal["error"]
    error: AnthropicErrorDetail
    request_id: str | None


ERROR_REPLIES: dict[int | str, Object] = {
    code: {"model": AnthropicErrorReply} for code in ("4XX", "5XX")
}


def is_anthropic(scope: Scope) -> bool:
    path: str = scope.get("path", "")
    if path.startswith("/v1/models"):
        return any(name == b"anthropic-version" for name, _ in scope["headers"])
    return path.startswith("/v1/messages")


def error_response(
    http_status: int, code: str, message: str, request_id: str | None = None
) -> Object:
    kind = (
        "billing_error"
        if code == BUDGET_SPENT
        else _TYPES.get(http_status, "invalid_request_error")
    )
    for in_chat, as_sent in _CHAT_PARAMETERS.items():
        message = message.replace(in_chat, as_sent)
    error = {"type": kind, "message": message, "code": code}
    return {"type": "error", "error": error, "request_id": request_id}


class ErrorShapeMiddleware:
    """Rewrites error replies, so that authentication and routing need not know of Anthropic."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not is_anthropic(scope):
            return await self._app(scope, receive, send)
        start: Message = {}
        body = bytearray()

        async def send_rewritten(message: Message) -> None:
            if message["type"] == "http.response.start":
                start.update(message)
                headers = MutableHeaders(scope=start)
                if "x-request-id" in headers:
                    headers["request-id"] = headers["x-request-id"]
                message = start
            if start["status"] < 400:
                return await send(message)
            body.extend(message.get("body", b""))
            if message is not start and not message.get("more_body"):
                await _send_error(start, orjson.loads(body)["error"], send)
            return None

        return await self._app(scope, receive, send_rewritten)


async def _send_error(start: Message, error: Object, send: Send) -> None:
    headers = MutableHeaders(scope=start)
    document = error_response(
        start["status"], error["code"], error["message"], headers.get("request-id")
    )
    body = orjson.dumps(document)
    headers["content-length"] = str(len(body))
    await send(start)
    await send({"type": "http.response.body", "body": body})
