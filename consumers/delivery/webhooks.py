"""Deliver ended requests, at least once: the last step in a request's life.

`queue_service/ledger/queue/completion.py` added the outbox entries. `Delivery` runs loops over
them. `results.py` publishes to Kafka, and `WebhookDispatcher` repeats these steps:

1. Lease a group of due entries, within the limits per destination and tenant.
2. Build each entry's event, and read its tenant's signing secrets.
3. Sign and POST each event (`WebhookSender`).
4. Remove the entry if it was delivered or is too old, and otherwise retry it with backoff.

The result then stays readable until `queue_service/ledger/requests/retention.py` erases it.
"""

from __future__ import annotations

import asyncio
import socket
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import aiohttp
import orjson
import structlog
from standardwebhooks import Webhook

from queue_service.base import addresses
from queue_service.base.backoff import backoff
from queue_service.consumers.delivery.results import ResultsPublisher
from queue_service.consumers.periodic import POLL_SECONDS, Wakeup, repeat, retry
from queue_service.ledger.auth.webhook_secrets import webhook_secrets
from queue_service.ledger.db import notifier
from queue_service.ledger.db.clock import LedgerClock
from queue_service.ledger.db.database import Database
from queue_service.ledger.queue import outbox
from queue_service.ledger.queue.outbox import OutboxEntry
from queue_service.protocol import traceparent
from queue_service.protocol.responses import naming
from queue_service.settings import Settings
from queue_service.settings.service import WebhookSettings
from queue_service.telemetry import logs, tracing
from queue_service.telemetry.tracing import Span

MAX_OPEN_WEBHOOKS = 512
MAX_OPEN_PER_TENANT = 256
MAX_OPEN_BYTES = 256 << 20
MAX_DESTINATION_BYTES = 8 << 20
_BUDGET_FIELDS = ("tenant", "unit", "amount", "spent", "resets_at")
_WEBHOOK_GROUP = 128
_LINGER_SECONDS = 0.02
_SETTLE_SECONDS = 5
_LONGEST_RETRY_SECONDS = 3600

log = structlog.get_logger()


class Delivery:
    """The delivery role: runs a loop for each kind of entry, and wakes them when requests end."""

    def __init__(self, settings: Settings, database: Database) -> None:
        self._database = database
        self._loops: dict[outbox.Kind, ResultsPublisher | WebhookDispatcher] = {
            "topic": ResultsPublisher(settings, database),
            "webhook": WebhookDispatcher(settings, database, "webhook"),
            "alert": WebhookDispatcher(settings, database, "alert"),
        }

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for loop in self._loops.values():
                tasks.create_task(loop.run())
            tasks.create_task(repeat("delivery", self._poll, POLL_SECONDS))
            await notifier.listen(self._database, notifier.ENDED, self._on_ended)

    async def _poll(self) -> None:
        for kind in await outbox.due_kinds(self._database):
            self._loops[kind].wakeup.wake()

    def _on_ended(self, _: str) -> None:
        self._loops["topic"].wakeup.wake()
        self._loops["webhook"].wakeup.wake()


class WebhookDispatcher:
    """Sends the outbox's webhooks concurrently, and records each outcome."""

    def __init__(self, settings: Settings, database: Database, kind: outbox.Kind) -> None:
        self.wakeup = Wakeup()
        self._kind = kind
        self._settings = settings
        self._database = database
        self._open: Counter[str] = Counter()
        self._open_by_tenant: Counter[str] = Counter()
        self._open_bytes: Counter[str] = Counter()
        self._finished: list[int] = []
        self._delays: dict[int, float] = {}

    async def run(self) -> None:
        sender = WebhookSender(self._settings.webhooks, self._database.clock)
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    await self._start_group(sender, tasks)
                    await asyncio.sleep(_LINGER_SECONDS)
                    await self.wakeup.wait()
                    await self._record_outcomes()
        finally:
            await sender.close()

    async def _start_group(self, sender: WebhookSender, tasks: asyncio.TaskGroup) -> None:
        webhooks = [build_event(entry) for entry in await retry("webhooks", self._take)]
        tenants = {webhook.tenant for webhook in webhooks}
        # Secrets are never cached, so that a rotation applies from the next try on.
        secrets = await retry(
            "webhooks", lambda: webhook_secrets(self._database, self._settings, tenants)
        )
        for webhook in webhooks:
            self._open[webhook.destination] += 1
            self._open_by_tenant[webhook.tenant] += 1
            self._open_bytes[webhook.destination] += len(webhook.body)
            tasks.create_task(self._deliver(sender, webhook, secrets[webhook.tenant]))
            self.wakeup.wake()  # The group may have been cut short by its size.

    async def _take(self) -> list[outbox.OutboxEntry]:
        """Lease the next entries. One group may exceed the byte limits and the tenant limit."""
        rules = self._settings.webhooks
        # However large its bodies, one destination counts for at most a quarter of the limit.
        if sum(min(n, MAX_OPEN_BYTES // 4) for n in self._open_bytes.values()) >= MAX_OPEN_BYTES:
            return []
        full = [to for to, size in self._open_bytes.items() if size >= MAX_DESTINATION_BYTES]
        return await outbox.take(
            self._database,
            self._kind,
            busy=dict(self._open) | dict.fromkeys(full, rules.per_destination),
            per_destination=rules.per_destination,
            limit=min(MAX_OPEN_WEBHOOKS - self._open.total(), _WEBHOOK_GROUP),
            full_tenants=[t for t, n in self._open_by_tenant.items() if n >= MAX_OPEN_PER_TENANT],
            seconds=rules.timeout + _SETTLE_SECONDS,
        )

    async def _deliver(
        self, sender: WebhookSender, webhook: WebhookEvent, secrets: list[str]
    ) -> None:
        """Send one webhook, and note its outcome for `_record_outcomes`."""
        rules = self._settings.webhooks
        failure = await sender.send(webhook, secrets)
        about = tracing.log_fields(webhook.request_id, webhook.trace)
        facts = about | {"to": webhook.destination, "tries": webhook.tries}
        if failure is None:
            if logs.is_verbose():
                log.debug("a webhook was delivered", **facts)
            self._finished.append(webhook.id)
        elif webhook.age >= rules.give_up_after:
            log.error("a webhook is given up", cause=failure, **facts)
            self._finished.append(webhook.id)
        else:
            log.warning("a webhook failed, and will be tried again", cause=failure, **facts)
            delay = backoff(webhook.tries, rules.first_retry, _LONGEST_RETRY_SECONDS)
            self._delays[webhook.id] = delay
        self._open -= Counter([webhook.destination])
        self._open_by_tenant -= Counter([webhook.tenant])
        self._open_bytes -= Counter({webhook.destination: len(webhook.body)})
        self.wakeup.wake()

    async def _record_outcomes(self) -> None:
        finished, delays, self._finished, self._delays = self._finished, self._delays, [], {}
        await retry("webhooks", lambda: outbox.remove(self._database, finished))
        await retry("webhooks", lambda: outbox.postpone(self._database, delays))


@dataclass(frozen=True, slots=True, kw_only=True)
class WebhookEvent:
    """A webhook that is ready to send. It holds the status only as the encoded body."""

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


def build_event(entry: OutboxEntry) -> WebhookEvent:
    """Build an entry's event. It depends only on the end state, so every try sends the same."""
    status = entry.status
    event_id = f"evt_{status['id'].partition('_')[2]}"
    state, data = _state_and_data(entry)
    event = {
        "id": event_id,
        "object": "event",
        "type": f"{entry.subject}.{state}",
        "created_at": int(datetime.fromisoformat(status["finished_at"]).timestamp()),
        "data": data,
    }
    return WebhookEvent(
        id=entry.id,
        request_id=status["id"],
        event_id=event_id,
        tenant=status["tenant"],
        destination=entry.destination,
        url=entry.url or "",
        tries=entry.tries,
        age=entry.age,
        body=orjson.dumps(event),
        state=status["status"],
        trace=entry.trace,
    )


def _state_and_data(entry: OutboxEntry) -> tuple[str, dict[str, Any]]:
    """Return the event's state and data. OpenAI's events carry only their subject's id."""
    status = entry.status
    if entry.subject == "response":
        return naming.state(status), {"id": naming.response_id(status["id"])}
    if entry.subject == "budget":
        return status["status"], {name: status[name] for name in _BUDGET_FIELDS}
    return status["status"], {"id": status["id"]} if entry.subject == "batch" else status


class WebhookSender:
    """Signs and posts webhooks, to allowed addresses only."""

    def __init__(self, settings: WebhookSettings, clock: LedgerClock) -> None:
        self._settings = settings
        self._clock = clock
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=self._open_socket),
            timeout=aiohttp.ClientTimeout(total=settings.timeout),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            headers={"Content-Type": "application/json", "User-Agent": "queue-service"},
        )

    async def send(self, webhook: WebhookEvent, secrets: Sequence[str]) -> str | None:
        """Return why the try failed, or None. The reason omits the path, which may be a secret."""
        attributes = tracing.base_attributes(webhook.request_id, webhook.tenant) | {
            "queue_service.status": webhook.state,
            "queue_service.try": webhook.tries,
        }
        span = Span.follow("webhook", webhook.trace, attributes, kind="CLIENT")
        code, failure = await self._post(webhook, secrets, span.traceparent)
        error = failure and str(code or "no_reply")
        span.end({"http.response.status_code": code}, error=error)
        return failure

    async def _post(
        self, webhook: WebhookEvent, secrets: Sequence[str], parent: str | None
    ) -> tuple[int | None, str | None]:
        """Return the HTTP status if there was a reply, and the reason if the try failed."""
        event_id, body = webhook.event_id, webhook.body
        now = self._clock.now()
        headers = {
            "webhook-id": event_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": " ".join(Webhook(s).sign(event_id, now, body) for s in secrets),
        } | ({traceparent.HEADER: parent} if parent else {})
        try:
            async with self._session.post(
                webhook.url, data=body, headers=headers, allow_redirects=False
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
        """Check each address just before connecting, so that DNS can't change in between."""
        family, kind, protocol, _, (address, *_) = target
        if not addresses.is_allowed(str(address), self._settings.allow_private):
            raise PermissionError(addresses.refusal(str(address)))
        return socket.socket(family, kind, protocol)
