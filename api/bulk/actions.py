"""Cancel, retry or erase all requests that match a selector, in groups, for a limited time a call.

Cancel and erase go newest first. A flow is served from its oldest end, so its running requests are
stopped last, and no freed slot is filled with a request that is about to be cancelled. In the other
order, each group would stop the engine's work only for the engine to start on the next group.
Retries go oldest first, so that the new requests keep the order of the originals.
"""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import orjson

from queue_service.api.bulk import cursors
from queue_service.api.bulk.cursors import Cursor
from queue_service.api.bulk.retries import BulkRetry
from queue_service.api.http.incoming import Sender
from queue_service.api.http.schemas import BulkBody, BulkReply, BulkRetryBody
from queue_service.api.reads.batches import find_batch
from queue_service.api.services import Services
from queue_service.kafka.errors import KafkaUnavailableError
from queue_service.ledger.batches import bulk_actions
from queue_service.ledger.requests import cancellation, retention, selection
from queue_service.ledger.requests.selection import SearchRange
from queue_service.protocol.selector import Action, Selector, Skipped
from queue_service.protocol.status import State

GROUP = 1000
WORK_SECONDS = 5.0
INTAKE_SECONDS = 5.0

Step = Callable[[list[int]], Awaitable[tuple[int, list[int]]]]
"""Acts on a group. Returns how many it acted on and which remain (all, if it made no progress)."""

_UNFINISHED: list[State] = ["queued", "running"]


class BulkAction:
    """One HTTP call of a bulk action. A large action takes several calls, linked by a cursor."""

    def __init__(
        self,
        services: Services,
        tenant: str,
        action: Action,
        body: BulkBody,
        sender: Sender,
    ) -> None:
        self._services = services
        self._tenant = tenant
        self._action = action
        self._body = body
        self._sender = sender
        self._count = 0
        self._stopped: list[str] = []

    async def run(self) -> BulkReply:
        body = self._body
        asked = [self._tenant, self._action, body.model_dump(exclude={"cursor"})]
        identity = orjson.dumps(asked, option=orjson.OPT_SORT_KEYS)
        cursor = cursors.read(body.cursor, identity) if body.cursor else await self._begin()
        rest, skipped = await self._act(cursor)
        if body.batch and not (body.cursor or self._count or skipped):
            # Nothing matched, so check that the batch exists.
            await find_batch(self._services.database, self._tenant, body.batch)
        return BulkReply(
            action=self._action,
            dry_run=body.dry_run,
            count=self._count,
            skipped=skipped,
            stopped_batches=self._stopped,
            intake_behind=cursor.intake_behind,
            has_more=rest is not None,
            cursor=cursors.write(replace(cursor, span=rest), identity) if rest else None,
        )

    async def _begin(self) -> Cursor:
        """Fix the set of requests that predate this call. Later calls inherit it by the cursor."""
        database = self._services.database
        asked_at = database.clock.now()
        moment = selection.SearchCutoff(await selection.last_seq(database), asked_at)
        if self._action != "retry":
            kind: bulk_actions.Kind = "cancelled" if self._action == "cancel" else "erased"
            self._stopped, self._count = await bulk_actions.apply_to_open_batches(
                database, self._tenant, self._body, kind, dry_run=self._body.dry_run
            )
        # The lines of a batch don't come through Kafka.
        intake_behind = not (self._body.batch or await self._pass_barrier())
        high = await selection.last_seq(database) + 1
        span = SearchRange(high=high, is_oldest_first=self._action == "retry", up_to=moment)
        given = self._body.idempotency_key if isinstance(self._body, BulkRetryBody) else None
        key = hashlib.sha256(given.encode()).digest() if given else secrets.token_bytes()
        return Cursor(span, intake_behind, key[: cursors.KEY_BYTES])

    async def _pass_barrier(self) -> bool:
        """Wait briefly for intake to catch up, and return whether it did.

        A cancel must work while Kafka or intake is down, so neither causes a refusal.
        """
        barrier = self._services.barrier
        with suppress(TimeoutError, KafkaUnavailableError):
            async with asyncio.timeout(INTAKE_SECONDS):
                await barrier.wait_until_passed(await barrier.ends(), first=0.01, cap=0.2)
                return True
        return False

    async def _act(self, cursor: Cursor) -> tuple[SearchRange | None, list[Skipped]]:
        database, body = self._services.database, self._body
        if isinstance(body, BulkRetryBody):
            retries = BulkRetry(self._services, self._tenant, body, cursor.key, self._sender)
            rest = await self._sweep(body, cursor.span, retries.step)
            if retries.refusal and not (self._count or retries.skipped):
                raise retries.refusal
            return rest, retries.skipped
        selector: Selector = body
        keep_id = self._services.settings.retention.ids
        step: Step = partial(retention.erase_group, database, keep_id=keep_id)
        if self._action == "cancel":
            states = [state for state in _UNFINISHED if state in (body.status or _UNFINISHED)]
            selector = body.model_copy(update={"status": states})
            step = partial(cancellation.cancel_group, database)
        return await self._sweep(selector, cursor.span, _count if body.dry_run else step), []

    async def _sweep(self, selector: Selector, span: SearchRange, step: Step) -> SearchRange | None:
        """Apply `step` to matching requests until the time is up, and return what remains."""
        until = time.monotonic() + WORK_SECONDS
        rounds = selection.search(self._services.database, self._tenant, selector, span, GROUP)
        async for found, reached in rounds:
            while found:
                group = found[:GROUP]
                count, left = await step(group)
                self._count += count
                found = left + found[GROUP:]
                if found and (left == group or time.monotonic() >= until):
                    return span.starting_at(found[0])
            if reached is not None and time.monotonic() >= until:
                return span.past(reached)
        return None


async def _count(seqs: list[int]) -> tuple[int, list[int]]:
    return len(seqs), []
