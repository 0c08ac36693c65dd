"""Track each call's memory reservations, and hold them until the client has read the reply."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from queue_service.api.http.replies import outage_reply
from queue_service.base import memory
from queue_service.base.memory import SMALL_BYTES, MemoryBudgetError, MemoryBudgets, Reservations

_UNRESERVED_REPLY_BYTES = 4 * SMALL_BYTES
"""Larger than any reply with a small answer, whose status holds the text twice."""


class BackPressureMiddleware:
    """Applies the budgets of `base.memory` to each call, and sends large replies in slices."""

    def __init__(self, app: ASGIApp, budgets: MemoryBudgets) -> None:
        self._app = app
        self._budgets = budgets

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        caller = scope.get("auth")
        reservations = Reservations(self._budgets, caller.tenant if caller else "")
        start: Message | None = None

        async def send_within_budget(message: Message) -> None:
            nonlocal start
            if message["type"] == "http.response.start":
                start = message
                return
            size = len(message.get("body", b""))
            if start:
                # The size of a report or a list of files is known only once it is built.
                is_unreserved = size > _UNRESERVED_REPLY_BYTES and reservations.is_empty
                may_refuse = caller and scope["method"] == "GET" and not message.get("more_body")
                if is_unreserved and may_refuse and not reservations.reserve_now("reply", size):
                    await outage_reply(MemoryBudgetError())(scope, receive, send)
                    return
                await send(start)
                start = None
            await (_send_in_slices(message, send) if size > SMALL_BYTES else send(message))

        try:
            with memory.charging(reservations):
                return await self._app(scope, receive, send_within_budget)
        finally:
            reservations.release_all()


async def _send_in_slices(message: Message, send: Send) -> None:
    """Uvicorn buffers a message of any size, but accepts the next only once that has drained."""
    body = message["body"]
    for at in range(0, len(body), SMALL_BYTES):
        has_more = at + SMALL_BYTES < len(body) or message.get("more_body", False)
        await send({**message, "body": body[at : at + SMALL_BYTES], "more_body": has_more})
