"""The retry step of a bulk action. One idempotency key retries each request at most once."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import orjson

from queue_service.api.actions import with_changes
from queue_service.api.http.incoming import Sender
from queue_service.api.http.schemas import BulkRetryBody
from queue_service.api.services import Services
from queue_service.base import memory
from queue_service.base.event_loop import cooperative
from queue_service.ledger.db.database import GROUP_BYTES
from queue_service.ledger.requests import originals
from queue_service.ledger.requests.originals import Original
from queue_service.protocol import ids
from queue_service.protocol.envelope import RefusedError
from queue_service.protocol.selector import Skipped


class BulkRetry:
    """Resubmits groups of ended requests, and counts those that it skips by reason."""

    def __init__(
        self,
        services: Services,
        tenant: str,
        body: BulkRetryBody,
        key: bytes,
        sender: Sender,
    ) -> None:
        self.refusal: RefusedError | None = None
        """Set once the tenant is at one of its limits. A later call retries the rest."""
        self._services = services
        self._tenant = tenant
        self._body = body
        self._key = key.hex()
        self._sender = sender
        # Every retry carries a copy of the changes.
        self._changes_bytes = len(orjson.dumps(body.changes))
        self._max_group = max(GROUP_BYTES // self._changes_bytes, 1)
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, tuple[str, str]] = {}

    @property
    def skipped(self) -> list[Skipped]:
        return [
            Skipped(code=code, count=self._counts[code], id=request_id, message=message)
            for code, (request_id, message) in self._firsts.items()
        ]

    async def step(self, seqs: list[int]) -> tuple[int, list[int]]:
        if self.refusal:
            return 0, seqs
        await memory.reserve("body", self._changes_bytes * min(len(seqs), self._max_group))
        group = await originals.read_group(self._services.database, seqs[: self._max_group])
        wanted = [original for original in group if not self._is_own(original)]
        refusals = await self._submit(wanted)
        count = 0
        for original in wanted:
            if (refusal := refusals.get(original.id)) is None:
                count += 1
            elif refusal.http_status == 429:
                self.refusal = refusal
                return count, seqs[seqs.index(original.seq) :]
            else:
                self._counts[refusal.code] += 1
                self._firsts.setdefault(refusal.code, (original.id, str(refusal)))
        return count, seqs[seqs.index(group[-1].seq) + 1 if group else self._max_group :]

    def _is_own(self, original: Original) -> bool:
        """Whether this same action created the request. A repeated call finds its own retries."""
        first = original.retry_of
        return first is not None and original.id == self._id_of_retry(first)

    async def _submit(self, group: list[Original]) -> dict[str, RefusedError]:
        refusals, documents = {}, {}
        async for original in cooperative(group):
            try:
                documents[original.id] = self._document(original)
            except RefusedError as refusal:
                refusals[original.id] = refusal
        submitter = self._services.submitter
        send = submitter.check if self._body.dry_run else submitter.submit
        outcomes: Sequence[object] = await send(
            self._tenant,
            list(documents.values()),
            list(documents),
            sender=self._sender,
            in_array=True,
        )
        pairs = zip(documents, outcomes, strict=True)
        return refusals | {i: outcome for i, outcome in pairs if isinstance(outcome, RefusedError)}

    def _document(self, original: Original) -> dict[str, Any]:
        if not original.has_ended:
            message = "Only a request that has ended can be retried."
            raise RefusedError("request_not_ended", message)
        has_other_retry = original.first_retry not in (None, self._id_of_retry(original.id))
        if has_other_retry and not self._body.again:
            message = f"It was retried as {original.first_retry}. Set `again` to retry it again."
            raise RefusedError("already_retried", message)
        if self._body.batch and "body" not in original.envelope and not self._body.changes:
            message = (
                "This line was never queued, so its body is only in the batch's file. "
                f"POST /v1/batches/{self._body.batch}/retry runs such lines."
            )
            raise RefusedError("original_has_no_body", message)
        key = {"idempotency_key": self._key_of(original.id)}
        return with_changes(original.envelope, self._body.changes) | key

    def _id_of_retry(self, request_id: str) -> str:
        return ids.from_key(self._tenant, self._key_of(request_id))

    def _key_of(self, request_id: str) -> str:
        """Request ids are derived from these keys, so their format must never change."""
        return f"retry:{self._key}:{request_id}"
