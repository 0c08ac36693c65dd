"""Tell a tenant that has a rate limit where it stands, in OpenAI's headers."""

import math

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from queue_service.ledger.tenants.rates import Bucket

LIMIT, REMAINING, RESET = RATE_HEADERS = tuple(
    f"x-ratelimit-{name}-requests" for name in ("limit", "remaining", "reset")
)


class RateHeadersMiddleware:
    """Adds the headers to each reply to a POST."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or "auth" not in scope:
            return await self._app(scope, receive, send)
        limits = scope["app"].state.services.limits

        async def send_with_headers(message: Message) -> None:
            if "headers" in message and (bucket := limits.bucket(scope["auth"].tenant)):
                _describe(bucket, MutableHeaders(scope=message))
            await send(message)

        return await self._app(scope, receive, send_with_headers)


def _describe(bucket: Bucket, headers: MutableHeaders) -> None:
    headers.append(LIMIT, str(bucket.rate.requests))
    headers.append(REMAINING, str(bucket.remaining))
    headers.append(RESET, f"{bucket.seconds_to_full:.3f}s")
    if not bucket.remaining and "retry-after" in headers:
        headers["retry-after"] = str(max(math.ceil(bucket.seconds_to_next), 1))
