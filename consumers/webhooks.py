"""Send one signed webhook, to a public address or one that the operator has listed."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import aiohttp
import orjson
from standardwebhooks import Webhook

from queue_service import addresses, traceparent, tracing
from queue_service.ledger.outbox import Owed
from queue_service.responses import naming
from queue_service.settings.service import WebhookSettings
from queue_service.tracing import Span


@dataclass(frozen=True, slots=True, kw_only=True)
class Parcel:
    """An open delivery. It holds the status once, as the bytes that are sent."""

    id: int
    request_id: str
    event_id: str
    tenant: str
    destination: str
    url: str
    tries: int
    age: float
    body: bytes
    state: str
    trace: str | None


def pack(owed: Owed) -> Parcel:
    """The event follows from the end state alone, so it is the same in every try and redelivery."""
    status = owed.status
    event_id = f"evt_{status['id'].partition('_')[2]}"
    state, data = _news(owed)
    event = {
        "id": event_id,
        "object": "event",
        "type": f"{owed.subject}.{state}",
        "created_at": int(datetime.fromisoformat(status["finished_at"]).timestamp()),
        "data": data,
    }
    return Parcel(
        id=owed.id,
        request_id=status["id"],
        event_id=event_id,
        tenant=status["tenant"],
        destination=owed.destination,
        url=owed.url or "",
        tries=owed.tries,
        age=owed.age,
        body=orjson.dumps(event),
        state=status["status"],
        trace=owed.trace,
    )


def _news(owed: Owed) -> tuple[str, dict[str, Any]]:
    """The end state and the data. OpenAI's events only name their subject."""
    status = owed.status
    if owed.subject == "response":
        return naming.state(status), {"id": naming.response_id(status["id"])}
    return status["status"], {"id": status["id"]} if owed.subject == "batch" else status


class WebhookSender:
    def __init__(self, settings: WebhookSettings) -> None:
        self._settings = settings
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=self._open_socket),
            timeout=aiohttp.ClientTimeout(total=settings.timeout),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            headers={"Content-Type": "application/json", "User-Agent": "queue-service"},
        )

    async def send(self, parcel: Parcel, secrets: Sequence[str]) -> str | None:
        """Return why the try failed, or None. The reason holds no path, which may be a secret."""
        attributes = tracing.about(parcel.request_id, parcel.tenant) | {
            "queue_service.status": parcel.state,
            "queue_service.try": parcel.tries,
        }
        span = Span.follow("webhook", parcel.trace, attributes, kind="CLIENT")
        code, failure = await self._post(parcel, secrets, span.traceparent)
        error = failure and str(code or "no_reply")
        span.end({"http.response.status_code": code}, error=error)
        return failure

    async def _post(
        self, parcel: Parcel, secrets: Sequence[str], parent: str | None
    ) -> tuple[int | None, str | None]:
        """The reply's status if there was one, and why the try failed if it did."""
        event_id, body = parcel.event_id, parcel.body
        now = datetime.now(UTC)
        headers = {
            "webhook-id": event_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": " ".join(Webhook(s).sign(event_id, now, body) for s in secrets),
        } | ({traceparent.HEADER: parent} if parent else {})
        try:
            async with self._session.post(
                parcel.url, data=body, headers=headers, allow_redirects=False
            ) as reply:
                return reply.status, None if 200 <= reply.status < 300 else f"HTTP {reply.status}"
        except TimeoutError:
            return None, f"no answer within {self._settings.timeout} s"
        except aiohttp.ClientConnectorError as error:
            return None, str(error.os_error)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return None, type(error).__name__

    async def close(self) -> None:
        await self._session.close()

    def _open_socket(self, target: aiohttp.AddrInfoType) -> socket.socket:
        """Called with each address just before it is dialled, so DNS can't change in between."""
        family, kind, protocol, _, (address, *_) = target
        if not addresses.is_allowed(str(address), self._settings.allow_private):
            raise PermissionError(addresses.refusal(str(address)))
        return socket.socket(family, kind, protocol)
