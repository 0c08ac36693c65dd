"""Accept requests. This needs Kafka alone, so it goes on while Postgres is down."""

import time
from datetime import UTC, datetime
from typing import Any

import orjson

from queue_service import ids
from queue_service.acceptance import Arrival, Request, accept
from queue_service.envelope import RefusedError
from queue_service.kafka.records import accepted_record
from queue_service.kafka.writer import Writer
from queue_service.ledger import statuses
from queue_service.ledger.database import Database, LedgerUnavailableError
from queue_service.settings import Settings
from queue_service.status import status_document, timestamp

Outcome = dict[str, Any] | RefusedError

_LOOKUP_SECONDS = 1
_LOOKUP_REST_SECONDS = 2


class Submission:
    def __init__(self, settings: Settings, writer: Writer, database: Database) -> None:
        self._settings = settings
        self._writer = writer
        self._database = database
        self._no_lookups_until = 0.0

    async def submit(self, tenant: str, documents: list[Any]) -> list[Outcome]:
        """A status or a refusal for each document, once Kafka has all those that are new."""
        checked = [self._check(tenant, document) for document in documents]
        requests = [item for item in checked if isinstance(item, Request)]
        keyed = [
            item.id
            for item, document in zip(checked, documents, strict=True)
            if isinstance(item, Request) and document.get("idempotency_key") is not None
        ]
        firsts = await self._look_up(tenant, keyed)
        new = []
        for request in requests:
            if request.id not in firsts:
                firsts[request.id] = (request.fingerprint, _pending(request))
                new.append(request)
        refused = await self._writer.write([accepted_record(r, self._settings.kafka) for r in new])
        for index in refused:
            del firsts[new[index].id]
        return [_outcome(item, firsts) if isinstance(item, Request) else item for item in checked]

    def _check(self, tenant: str, document: Any) -> Request | RefusedError:
        try:
            return accept(document, Arrival(tenant, datetime.now(UTC), ids.fresh()), self._settings)
        except RefusedError as refusal:
            return refusal

    async def _look_up(
        self, tenant: str, request_ids: list[str]
    ) -> dict[str, tuple[bytes, dict[str, Any]]]:
        """Only a courtesy: the ledger keeps the first body of a key whether or not we look."""
        if request_ids and time.monotonic() >= self._no_lookups_until:
            try:
                found = await statuses.known(self._database, tenant, request_ids, _LOOKUP_SECONDS)
                return {i: (k.fingerprint, k.status) for i, k in found.items() if k.status}
            except LedgerUnavailableError:
                self._no_lookups_until = time.monotonic() + _LOOKUP_REST_SECONDS
        return {}


def _outcome(request: Request, firsts: dict[str, tuple[bytes, dict[str, Any]]]) -> Outcome:
    if request.id not in firsts:
        message = "The request is larger than Kafka takes. Raise the topic's max.message.bytes."
        return RefusedError("request_too_large", message, http_status=413)
    fingerprint, status = firsts[request.id]
    if fingerprint != request.fingerprint:
        message = f"This idempotency key belongs to {request.id}, which has another body."
        return RefusedError(
            "idempotency_conflict", message, param="idempotency_key", http_status=409
        )
    return status


def _pending(request: Request) -> dict[str, Any]:
    return status_document(
        id=request.id,
        status="pending",
        tenant=request.tenant,
        model=request.model,
        custom_id=request.custom_id,
        metadata=orjson.Fragment(request.metadata or b"{}"),
        priority=request.priority,
        created_at=timestamp(request.created_at),
    )
