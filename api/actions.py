"""What a tenant can do to one of its requests. Each first passes the read barrier."""

from typing import Any

from queue_service.api.lookup import ErasedError, Lookup
from queue_service.api.retrying import with_changes
from queue_service.api.submission import Outcome, Submission
from queue_service.envelope import RefusedError
from queue_service.ledger import cancelling, forgetting, outbox, statuses
from queue_service.ledger.database import Database
from queue_service.settings import Settings
from queue_service.status import END_STATES
from queue_service.tracing import Family


class Actions:
    def __init__(
        self, settings: Settings, database: Database, lookup: Lookup, submission: Submission
    ) -> None:
        self._settings = settings
        self._database = database
        self._lookup = lookup
        self._submission = submission

    async def cancel(self, tenant: str, request_id: str) -> dict[str, Any]:
        status = await self._lookup.status(tenant, request_id)
        if status["status"] in END_STATES:
            return status
        await cancelling.cancel(self._database, tenant, request_id)
        return await self._lookup.in_ledger(tenant, request_id) or status

    async def retry(self, tenant: str, request_id: str, changes: Any, family: Family) -> Outcome:
        await self._ended(tenant, request_id, "retried")
        if (original := await statuses.envelope(self._database, tenant, request_id)) is None:
            raise ErasedError(request_id)
        document = with_changes(original, changes)
        [outcome] = await self._submission.submit(tenant, [document], [request_id], family=family)
        return outcome

    async def redeliver(self, tenant: str, request_id: str) -> dict[str, Any]:
        ended = await self._ended(tenant, request_id, "redelivered")
        status = await self._lookup.with_answer(tenant, ended)
        if await outbox.redeliver(self._database, tenant, request_id):
            return status
        if await statuses.seq_of(self._database, tenant, request_id) is None:
            raise ErasedError(request_id)
        message = f"{request_id} has no webhook, so there is nothing to send again."
        raise RefusedError("no_webhook", message, http_status=409)

    async def erase(self, tenant: str, request_id: str) -> None:
        try:
            await self._lookup.brief_status(tenant, request_id)
        except ErasedError:
            return  # So that a caller who missed the reply can ask again.
        keep_id = self._settings.retention.ids
        await forgetting.erase(self._database, tenant, request_id, keep_id=keep_id)

    async def _ended(self, tenant: str, request_id: str, done: str) -> dict[str, Any]:
        status = await self._lookup.brief_status(tenant, request_id)
        if status["status"] not in END_STATES:
            message = (
                f"{request_id} is {status['status']}, and only a request that has ended can be "
                f"{done}. Wait for its end, or cancel it."
            )
            raise RefusedError("request_not_ended", message, http_status=409)
        return status
