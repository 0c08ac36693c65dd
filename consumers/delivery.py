"""Delivery empties the outbox: to results topics, and to webhooks. Each is at least once."""

import asyncio
from collections import Counter

import structlog

from queue_service import logs, tracing
from queue_service.backoff import backoff
from queue_service.consumers.pacing import Alarm, keep_trying
from queue_service.consumers.publishing import ResultsPublisher
from queue_service.consumers.webhooks import Parcel, WebhookSender, pack
from queue_service.ledger import outbox, signals
from queue_service.ledger.database import Database
from queue_service.ledger.webhook_secrets import webhook_secrets
from queue_service.settings import Settings

MAX_OPEN_WEBHOOKS = 512
MAX_OPEN_FOR_A_TENANT = 256
MAX_OPEN_BYTES = 256 << 20
MAX_DESTINATION_BYTES = 8 << 20
_WEBHOOK_GROUP = 128
_GATHER_SECONDS = 0.02
_SETTLE_SECONDS = 5
_LONGEST_RETRY_SECONDS = 3600

log = structlog.get_logger()


class Delivery:
    def __init__(self, settings: Settings, database: Database) -> None:
        self._database = database
        self._parts = (ResultsPublisher(settings, database), WebhookDispatcher(settings, database))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for part in self._parts:
                tasks.create_task(part.run())
            await signals.listen(self._database, signals.ENDED, self._on_ended)

    def _on_ended(self, _: str) -> None:
        for part in self._parts:
            part.alarm.ring()


class WebhookDispatcher:
    def __init__(self, settings: Settings, database: Database) -> None:
        self.alarm = Alarm()
        self._settings = settings
        self._database = database
        self._open: Counter[str] = Counter()
        self._open_by_tenant: Counter[str] = Counter()
        self._open_bytes: Counter[str] = Counter()
        self._over: list[int] = []
        self._delays: dict[int, float] = {}

    async def run(self) -> None:
        sender = WebhookSender(self._settings.webhooks)
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    await self._settle()
                    await self._open_group(sender, tasks)
                    await asyncio.sleep(_GATHER_SECONDS)
                    await self.alarm.sleep()
        finally:
            await sender.close()

    async def _open_group(self, sender: WebhookSender, tasks: asyncio.TaskGroup) -> None:
        parcels = [pack(owed) for owed in await keep_trying("webhooks", self._take)]
        tenants = {parcel.tenant for parcel in parcels}
        # Read for each group and never kept, so that a rotation holds from the next try on.
        secrets = await keep_trying(
            "webhooks", lambda: webhook_secrets(self._database, self._settings, tenants)
        )
        for parcel in parcels:
            self._open[parcel.destination] += 1
            self._open_by_tenant[parcel.tenant] += 1
            self._open_bytes[parcel.destination] += len(parcel.body)
            tasks.create_task(self._try(sender, parcel, secrets[parcel.tenant]))
            self.alarm.ring()  # The group may have been cut short by its size.

    async def _take(self) -> list[outbox.Owed]:
        """The limits on bytes and for a tenant may each be passed by one group."""
        rules = self._settings.webhooks
        # However large its bodies, one destination counts for only a part of the whole.
        if sum(min(n, MAX_OPEN_BYTES // 4) for n in self._open_bytes.values()) >= MAX_OPEN_BYTES:
            return []
        full = [to for to, size in self._open_bytes.items() if size >= MAX_DESTINATION_BYTES]
        return await outbox.take(
            self._database,
            "webhook",
            busy=dict(self._open) | dict.fromkeys(full, rules.per_destination),
            per_destination=rules.per_destination,
            limit=min(MAX_OPEN_WEBHOOKS - self._open.total(), _WEBHOOK_GROUP),
            full_tenants=[t for t, n in self._open_by_tenant.items() if n >= MAX_OPEN_FOR_A_TENANT],
            seconds=rules.timeout + _SETTLE_SECONDS,
        )

    async def _try(self, sender: WebhookSender, parcel: Parcel, secrets: list[str]) -> None:
        rules = self._settings.webhooks
        failure = await sender.send(parcel, secrets)
        about = tracing.for_the_log(parcel.request_id, parcel.trace)
        facts = about | {"to": parcel.destination, "tries": parcel.tries}
        if failure is None:
            if logs.is_verbose():
                log.debug("a webhook was delivered", **facts)
            self._over.append(parcel.id)
        elif parcel.age >= rules.give_up_after:
            log.error("a webhook is given up", cause=failure, **facts)
            self._over.append(parcel.id)
        else:
            log.warning("a webhook failed, and will be tried again", cause=failure, **facts)
            delay = backoff(parcel.tries, rules.first_retry, _LONGEST_RETRY_SECONDS)
            self._delays[parcel.id] = delay
        self._open -= Counter([parcel.destination])
        self._open_by_tenant -= Counter([parcel.tenant])
        self._open_bytes -= Counter({parcel.destination: len(parcel.body)})
        self.alarm.ring()

    async def _settle(self) -> None:
        over, delays, self._over, self._delays = self._over, self._delays, [], {}
        await keep_trying("webhooks", lambda: outbox.remove(self._database, over))
        await keep_trying("webhooks", lambda: outbox.postpone(self._database, delays))
