"""Cancel, retry, redeliver or erase one request. Each action first passes the read barrier."""

from typing import Any

from queue_service.api.http.incoming import Sender
from queue_service.api.reads.lookup import ErasedError, StatusLookup
from queue_service.api.submit import Outcome, Submitter
from queue_service.base import strict_json
from queue_service.ledger.db.database import Database
from queue_service.ledger.queue import outbox
from queue_service.ledger.requests import cancellation, retention, statuses
from queue_service.protocol import bodies, scoring
from queue_service.protocol.envelope import Options, RefusedError, check_size
from queue_service.protocol.status import END_STATES
from queue_service.settings.live import LiveSettings

_OUTER = Options.model_fields.keys() | {"url", "method"}
_INPUTS = {"messages", "prompt", "input"}
_TOKEN_LIMITS = {"max_tokens", "max_completion_tokens"}
_AS_IN_RESPONSES = {"prompt": "input", "max_tokens": "max_output_tokens"}


def with_changes(original: dict[str, Any], changes: Any) -> dict[str, Any]:
    """Apply a retry's changes to the original envelope.

    A change, in the flat or the nested form, replaces a whole field. A null removes the field.
    """
    if not isinstance(changes, dict):
        message = 'The changes are a JSON object such as {"max_tokens": 500}.'
        raise RefusedError("invalid_request", message)
    if problem := strict_json.find_problem(changes):
        raise RefusedError("invalid_request", problem)
    outer = _merge(original, {name: changes[name] for name in changes if name in _OUTER})
    url = outer.get("url", bodies.CHAT)
    url = bodies.endpoint_of(url) if isinstance(url, str) else url
    given = _body_changes(changes, url)
    body = _merge(_inherited(original, url, given), given)
    if "body" not in original and _INPUTS.isdisjoint(body) and not scoring.names_in(body):
        message = (
            "This request failed on arrival, so its body was not kept. Give a whole request as the "
            "changes, with `prompt`, `messages` or `body`."
        )
        raise RefusedError("original_has_no_body", message)
    if given:
        check_size(len(strict_json.dumps(body)))
    return outer | {"body": body}


def _body_changes(changes: dict[str, Any], url: Any) -> dict[str, Any]:
    flat = {name: value for name, value in changes.items() if name not in {*_OUTER, "body"}}
    if not isinstance(nested := changes.get("body", {}), dict):
        raise RefusedError("invalid_request", "body: must be an object.", param="body")
    if url == bodies.CHAT and (prompt := flat.pop("prompt", None)) is not None:
        if (flat | nested).get("messages") is not None:
            message = "A request needs exactly one of `prompt` and `messages`."
            raise RefusedError("invalid_request", message, param="prompt")
        if not (isinstance(prompt, str) and prompt):
            message = "prompt: must be a string that is not empty."
            raise RefusedError("invalid_request", message, param="prompt")
        flat["messages"] = [{"role": "user", "content": prompt}]
    if url == bodies.RESPONSES:
        flat = {_AS_IN_RESPONSES.get(name, name): value for name, value in flat.items()}
    return flat | nested


def _inherited(original: dict[str, Any], url: Any, given: dict[str, Any]) -> dict[str, Any]:
    body: dict[str, Any] = original.get("body", {})
    if url != original.get("url"):
        # Another endpoint takes other parameters.
        return {"model": body.get("model")}
    # The two token limits mean the same, so drop the one that was not changed: it might win.
    outdated = _TOKEN_LIMITS - given.keys() if _TOKEN_LIMITS & given.keys() else ()
    return {name: value for name, value in body.items() if name not in outdated}


def _merge(fields: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    removed = {name for name in fields if changes.get(name, True) is None}
    return {name: value for name, value in (fields | changes).items() if name not in removed}


class Actions:
    """The actions that a tenant can take on one of its requests."""

    def __init__(
        self, live: LiveSettings, database: Database, lookup: StatusLookup, submitter: Submitter
    ) -> None:
        self._live = live
        self._database = database
        self._lookup = lookup
        self._submitter = submitter

    async def cancel(self, tenant: str, request_id: str) -> dict[str, Any]:
        status = await self._lookup.status(tenant, request_id)
        if status["status"] in END_STATES:
            return status
        await cancellation.cancel(self._database, tenant, request_id)
        return await self._lookup.in_ledger(tenant, request_id) or status

    async def retry(self, tenant: str, request_id: str, changes: Any, sender: Sender) -> Outcome:
        await self._ended(tenant, request_id, "retried")
        if (original := await statuses.envelope(self._database, tenant, request_id)) is None:
            raise ErasedError(request_id)
        document = with_changes(original, changes)
        [outcome] = await self._submitter.submit(tenant, [document], [request_id], sender=sender)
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
            return  # Erasing is idempotent, so a caller who missed the reply can repeat it.
        keep_id = self._live.current.retention.ids
        await retention.erase(self._database, tenant, request_id, keep_id=keep_id)

    async def _ended(self, tenant: str, request_id: str, done: str) -> dict[str, Any]:
        status = await self._lookup.brief_status(tenant, request_id)
        if status["status"] not in END_STATES:
            message = (
                f"{request_id} is {status['status']}, and only a request that has ended can be "
                f"{done}. Wait for its end, or cancel it."
            )
            raise RefusedError("request_not_ended", message, http_status=409)
        return status
