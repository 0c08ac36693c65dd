"""Accept requests over HTTP and write them to Kafka. This is the first step of a request.

`Submitter.submit` lists the steps. Only Kafka is required, so submits succeed while Postgres is
down. From Kafka, the request goes on to `consumers/intake/consumer.py`, which admits it to the
ledger.
"""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import orjson

from queue_service.acceptance.rules import Arrival, accept
from queue_service.api.backlog import BacklogLimiter
from queue_service.api.http.incoming import Sender
from queue_service.api.limits import TenantLimits
from queue_service.api.reads.waiters import Waiters
from queue_service.base.event_loop import cooperative
from queue_service.kafka.errors import KafkaUnavailableError
from queue_service.kafka.records import Record, accepted_record
from queue_service.kafka.writer import Writer
from queue_service.ledger.db.database import Database, LedgerUnavailableError
from queue_service.ledger.requests import key_reservations
from queue_service.ledger.requests.key_reservations import KeysInUse
from queue_service.ledger.requests.statuses import KnownRequest
from queue_service.protocol import ids
from queue_service.protocol.envelope import RefusedError
from queue_service.protocol.request import Request
from queue_service.protocol.status import status_document, timestamp
from queue_service.settings.live import LiveSettings
from queue_service.telemetry import tracing
from queue_service.telemetry.tracing import Span, TraceGroup

Outcome = dict[str, Any] | RefusedError
"""The result for one submitted document: its status, or why it was refused."""

_LOOKUP_SECONDS = 1
_LOOKUP_BACKOFF_SECONDS = 2
"""How long idempotency keys are not looked up after Postgres has failed to answer."""


class Submitter:
    """Validates requests and writes them to Kafka. Every route that submits goes through it."""

    def __init__(
        self,
        live: LiveSettings,
        writer: Writer,
        database: Database,
        backlog: BacklogLimiter,
        limits: TenantLimits,
        waiters: Waiters,
    ) -> None:
        self._live = live
        self._writer = writer
        self._database = database
        self._backlog = backlog
        self._limits = limits
        self._waiters = waiters
        self._no_lookups_until = 0.0

    async def submit(
        self,
        tenant: str,
        documents: list[Any],
        retry_of: Sequence[str] = (),
        *,
        sender: Sender,
        in_array: bool = False,
        job: str | None = None,
        keys_are_new: bool = False,
    ) -> list[Outcome]:
        """Return a status or a refusal for each document, once Kafka has the new requests.

        For retries, `retry_of` has the id of each one's original. `keys_are_new` is the
        caller's word that it has just made up the idempotency keys, which saves their lookup.
        """
        # 1. Validate each document, and give it its id.
        checked = await self.check(
            tenant, documents, retry_of, sender=sender, in_array=in_array, job=job
        )
        requests = [item for item in checked if isinstance(item, Request)]

        # 2. Find the repeats of idempotency keys. Look in memory first and then in Postgres, so
        # that a request which intake admits in between is still found.
        keyed = {} if keys_are_new else _keyed(checked, documents)
        repeats = self._backlog.unadmitted_among(tenant, keyed)
        firsts, reserved = await self._reserve_keys(tenant, keyed)
        new = _pick_new(requests, firsts, reserved)

        # 3. Refuse the requests that would take the tenant past its backlog, budget or rate.
        wanted = [request.id for request in new if request.id not in repeats]
        await self._backlog.refresh_if_full(tenant, len(wanted))
        with self._backlog.reserve(tenant, wanted) as granted:
            refusals = {i: self._backlog.refusal(tenant) for i in wanted if i not in granted}
            refusals |= await self._limits.refusals(tenant, [i for i in wanted if i in granted])
            accepted = [request for request in new if request.id not in refusals]

            # 4. Choose the topic. Bulk work can outrun intake, and must not delay other requests.
            kafka, overflows = self._live.current.kafka, self._backlog.overflows(tenant, accepted)
            topic = kafka.overflow_topic if overflows else kafka.accepted_topic

            # 5. Write the rest to Kafka, and wait for its acknowledgement.
            if accepted and not in_array:
                self._waiters.expect(tenant, accepted[0].id)
            try:
                refusals |= await self._write(accepted, topic, sender.trace_group)
            except KafkaUnavailableError:
                await self._limits.refund(tenant, sum(r.id not in repeats for r in accepted))
                raise
            self._backlog.confirm(tenant, (r.id for r in accepted if r.id not in refusals))

        # 6. Free the keys of refused requests, and reply in the order of the documents.
        await self._release_keys((refusals.keys() & keyed.keys()) - reserved.keys())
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
        sender: Sender,
        in_array: bool = False,
        job: str | None = None,
    ) -> list[Request | RefusedError]:
        """Validate each document as `submit` does, without writing anything."""
        pairs, now = zip_longest(documents, retry_of), self._database.clock.now
        return [
            self._check(
                document,
                Arrival(tenant, now(), ids.fresh(), first, in_array, job, key_id=sender.key_id),
            )
            async for document, first in cooperative(pairs)
        ]

    def _check(self, document: Any, arrival: Arrival) -> Request | RefusedError:
        try:
            return accept(document, arrival, self._live.current)
        except RefusedError as refusal:
            return refusal

    async def _reserve_keys(self, tenant: str, keyed: dict[str, bytes]) -> KeysInUse:
        """Reserve idempotency keys in Postgres, and return those that were already taken.

        This is skipped in an outage. That is safe, as the ledger keeps only a key's first body.
        """
        if keyed and time.monotonic() >= self._no_lookups_until:
            try:
                return await key_reservations.reserve(
                    self._database, tenant, keyed, _LOOKUP_SECONDS
                )
            except LedgerUnavailableError:
                self._no_lookups_until = time.monotonic() + _LOOKUP_BACKOFF_SECONDS
        return KeysInUse({}, {})

    async def _release_keys(self, request_ids: set[str]) -> None:
        """Free the keys of refused requests, so that another body can use them."""
        if request_ids and time.monotonic() >= self._no_lookups_until:
            with suppress(LedgerUnavailableError):
                await key_reservations.release(self._database, request_ids, _LOOKUP_SECONDS)

    async def _write(
        self, requests: list[Request], topic: str, trace_group: TraceGroup
    ) -> dict[str, RefusedError]:
        """Write to Kafka, and return a refusal, by id, for each request that it finds too large."""
        spans = await _begin_spans(requests, topic, trace_group)
        records = [accepted_record(request, topic) async for request in cooperative(requests)]
        try:
            refused = await self._writer.write(records)
        except KafkaUnavailableError:
            for span in spans:
                span.end(error="unavailable")
            raise
        limit = await self._writer.describe_limit(topic) if refused else ""
        refusals = {requests[i].id: _too_large(records[i], limit) for i in refused}
        for request, span in zip(requests, spans, strict=False):
            span.end(error=refusals[request.id].code if request.id in refusals else None)
        return refusals


def _keyed(checked: list[Request | RefusedError], documents: list[Any]) -> dict[str, bytes]:
    """The fingerprints of the requests that have an idempotency key, by id. The first one wins."""
    keyed: dict[str, bytes] = {}
    for item, document in zip(checked, documents, strict=True):
        if isinstance(item, Request) and document.get("idempotency_key") is not None:
            keyed.setdefault(item.id, item.fingerprint)
    return keyed


def _pick_new(
    requests: list[Request], firsts: dict[str, KnownRequest], reserved: Mapping[str, bytes]
) -> list[Request]:
    """Return the requests that must be written, and add them to `firsts` as pending."""
    new = []
    for request in requests:
        owns_key = reserved.get(request.id) in (None, request.fingerprint)
        if owns_key and request.id not in firsts:
            firsts[request.id] = KnownRequest(request.fingerprint, _pending(request))
            new.append(request)
    return new


async def _begin_spans(requests: list[Request], topic: str, trace_group: TraceGroup) -> list[Span]:
    """Begin a span for each request, if tracing is on or the caller sent a `traceparent`."""
    spans = []
    if tracing.is_on() or trace_group.parent:
        async for request in cooperative(requests):
            spans.append(_begin_span(request, topic, trace_group))
            request.trace = spans[-1].traceparent or request.trace
    return spans


def _begin_span(r: Request, topic: str, trace_group: TraceGroup) -> Span:
    attributes = tracing.base_attributes(r.id, r.tenant, r.model) | tracing.kafka_attributes(topic)
    return trace_group.begin("accept", attributes, kind="PRODUCER", at=r.created_at)


def _too_large(record: Record, limit: str) -> RefusedError:
    message = f"The request takes {len(record.value or b''):,} bytes, and doesn't fit in {limit}."
    return RefusedError("request_too_large", message, http_status=413)


def _outcome(request: Request, first: KnownRequest | None) -> Outcome:
    """The status of the first request with this id, or a refusal if that had another body.

    With no `first`, the idempotency key is reserved for another body.
    """
    if first and first.status is None:
        message = (
            f"This idempotency key belongs to {request.id}, which was erased. Use another key."
        )
        return RefusedError("request_erased", message, param="idempotency_key", http_status=409)
    if first and first.status and first.fingerprint == request.fingerprint:
        return first.status
    return conflict(request.id)


def conflict(request_id: str) -> RefusedError:
    message = f"This idempotency key belongs to {request_id}, which has another body."
    return RefusedError("idempotency_conflict", message, param="idempotency_key", http_status=409)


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
