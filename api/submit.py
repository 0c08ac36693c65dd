"""Accept requests. This needs Kafka alone, so it goes on while Postgres is down."""

import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import zip_longest
from typing import Any

import orjson

from queue_service.acceptance.rules import Arrival, accept
from queue_service.api.backlog import Backlog
from queue_service.base.event_loop import in_turns
from queue_service.kafka.connection import KafkaUnavailableError
from queue_service.kafka.records import accepted_record
from queue_service.kafka.writer import Writer
from queue_service.ledger.db.database import Database, LedgerUnavailableError
from queue_service.ledger.requests import key_reservations
from queue_service.ledger.requests.key_reservations import Taken
from queue_service.ledger.requests.statuses import Known
from queue_service.protocol import ids
from queue_service.protocol.envelope import RefusedError
from queue_service.protocol.footprints import BULK_BYTES
from queue_service.protocol.request import Request
from queue_service.protocol.status import status_document, timestamp
from queue_service.settings import Settings
from queue_service.telemetry import tracing
from queue_service.telemetry.tracing import Family, Span

Outcome = dict[str, Any] | RefusedError

_LOOKUP_SECONDS = 1
_LOOKUP_REST_SECONDS = 2
_OVERFLOW_AT = 1000


class Submission:
    def __init__(
        self, settings: Settings, writer: Writer, database: Database, backlog: Backlog
    ) -> None:
        self._settings = settings
        self._writer = writer
        self._database = database
        self._backlog = backlog
        self._no_lookups_until = 0.0

    async def submit(
        self,
        tenant: str,
        documents: list[Any],
        retry_of: Sequence[str] = (),
        *,
        family: Family,
        in_array: bool = False,
    ) -> list[Outcome]:
        """A status or a refusal for each document, once Kafka has all those that are new.

        For retries, `retry_of` has the id of each one's original.
        """
        checked = await self.check(tenant, documents, retry_of, in_array=in_array)
        requests = [item for item in checked if isinstance(item, Request)]
        keyed: dict[str, bytes] = {}
        for item, document in zip(checked, documents, strict=True):
            if isinstance(item, Request) and document.get("idempotency_key") is not None:
                keyed.setdefault(item.id, item.fingerprint)
        # In this order, a request that is admitted meanwhile is found by one of the two.
        repeats = self._backlog.unseen_among(tenant, keyed)
        firsts, reserved = await self._reserve(tenant, keyed)
        new = []
        for request in requests:
            is_its_key = reserved.get(request.id) in (None, request.fingerprint)
            if is_its_key and request.id not in firsts:
                firsts[request.id] = Known(request.fingerprint, _pending(request))
                new.append(request)
        topic = self._topic(tenant, new, in_array)
        refusals = await self._write(tenant, new, repeats, topic, family)
        await self._release((refusals.keys() & keyed.keys()) - reserved.keys())
        return [
            refusals.get(item.id) or _outcome(item, firsts.get(item.id))
            if isinstance(item, Request)
            else item
            for item in checked
        ]

    async def check(
        self,
        tenant: str,
        documents: list[Any],
        retry_of: Sequence[str] = (),
        *,
        in_array: bool = False,
    ) -> list[Request | RefusedError]:
        """What `submit` would make of each document. Nothing is written."""
        pairs = zip_longest(documents, retry_of)
        return [
            self._check(document, Arrival(tenant, datetime.now(UTC), ids.fresh(), first, in_array))
            async for document, first in in_turns(pairs)
        ]

    def _check(self, document: Any, arrival: Arrival) -> Request | RefusedError:
        try:
            return accept(document, arrival, self._settings)
        except RefusedError as refusal:
            return refusal

    async def _reserve(self, tenant: str, keyed: dict[str, bytes]) -> Taken:
        """Skipped in an outage: the ledger keeps the first body of a key in any case."""
        if keyed and time.monotonic() >= self._no_lookups_until:
            try:
                return await key_reservations.reserve(
                    self._database, tenant, keyed, _LOOKUP_SECONDS
                )
            except LedgerUnavailableError:
                self._no_lookups_until = time.monotonic() + _LOOKUP_REST_SECONDS
        return Taken({}, {})

    async def _release(self, request_ids: set[str]) -> None:
        """The key of a request that was refused is free for another body."""
        if request_ids and time.monotonic() >= self._no_lookups_until:
            with suppress(LedgerUnavailableError):
                await key_reservations.release(self._database, request_ids, _LOOKUP_SECONDS)

    def _topic(self, tenant: str, requests: list[Request], in_array: bool) -> str:
        """Arrays and large bodies can outrun intake, and must not stand before other work.

        Only the excess goes aside, since within one topic the first body of a key always wins.
        """
        kafka, unseen = self._settings.kafka, self._backlog.unseen(tenant)
        is_large = sum(len(request.body or b"") for request in requests) > BULK_BYTES
        is_excess = (in_array and unseen > _OVERFLOW_AT) or (is_large and unseen > 0)
        return kafka.overflow_topic if is_excess else kafka.accepted_topic

    async def _write(
        self, tenant: str, requests: list[Request], repeats: set[str], topic: str, family: Family
    ) -> dict[str, RefusedError]:
        """Write those that there is room for, and return why the others were refused, by id."""
        wanted = [request.id for request in requests if request.id not in repeats]
        await self._backlog.update_if_short(tenant, len(wanted))
        with self._backlog.reserve(tenant, wanted) as placed:
            refusals = {i: self._backlog.refusal(tenant) for i in wanted if i not in placed}
            going = [request for request in requests if request.id not in refusals]
            refusals |= await self._send(going, topic, family)
            self._backlog.confirm(tenant, (r.id for r in going if r.id not in refusals))
        return refusals

    async def _send(
        self, requests: list[Request], topic: str, family: Family
    ) -> dict[str, RefusedError]:
        spans = await _begin_spans(requests, topic, family)
        records = [accepted_record(request, topic) async for request in in_turns(requests)]
        try:
            refusals = {requests[i].id: _too_large() for i in await self._writer.write(records)}
        except KafkaUnavailableError:
            for span in spans:
                span.end(error="unavailable")
            raise
        for request, span in zip(requests, spans, strict=False):
            span.end(error=refusals[request.id].code if request.id in refusals else None)
        return refusals


async def _begin_spans(requests: list[Request], topic: str, family: Family) -> list[Span]:
    """Put each request in its trace. There are none unless we trace, or the caller does."""
    spans = []
    if tracing.is_on() or family.parent:
        async for request in in_turns(requests):
            spans.append(_begin_span(request, topic, family))
            request.trace = spans[-1].traceparent or request.trace
    return spans


def _begin_span(r: Request, topic: str, family: Family) -> Span:
    attributes = tracing.about(r.id, r.tenant, r.model) | tracing.on_kafka(topic)
    return family.begin("accept", attributes, kind="PRODUCER", at=r.created_at)


def _too_large() -> RefusedError:
    message = "The request is larger than Kafka takes. Raise the topic's max.message.bytes."
    return RefusedError("request_too_large", message, http_status=413)


def _outcome(request: Request, first: Known | None) -> Outcome:
    """With no `first`, the key is reserved for another body."""
    if first and first.status is None:
        code, fact = "request_erased", "was erased. Use another key"
    elif first and first.status and first.fingerprint == request.fingerprint:
        return first.status
    else:
        code, fact = "idempotency_conflict", "has another body"
    message = f"This idempotency key belongs to {request.id}, which {fact}."
    return RefusedError(code, message, param="idempotency_key", http_status=409)


def _pending(request: Request) -> dict[str, Any]:
    return status_document(
        id=request.id,
        status="pending",
        tenant=request.tenant,
        model=request.model,
        custom_id=request.custom_id,
        retry_of=request.retry_of,
        metadata=orjson.Fragment(request.metadata or b"{}"),
        fingerprint=request.fingerprint.hex(),
        priority=request.priority,
        created_at=timestamp(request.created_at),
    )
