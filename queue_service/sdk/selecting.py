"""The operations that take a selector: listing, and cancel, retry and erase in bulk."""

import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, TypedDict

from queue_service.protocol.selector import METADATA_PREFIX, Action, BulkResult, as_text
from queue_service.protocol.status import State, Status
from queue_service.sdk.calls import Operation
from queue_service.sdk.envelopes import without_numpy
from queue_service.sdk.errors import (
    BudgetSpentError,
    QueueFullError,
    RateLimitError,
    UnavailableError,
)
from queue_service.sdk.operations import Operations

_PAGE_ITEMS = 100
_PAGING = ("after", "limit", "cursor")
"""The routes accept these beside a selector, but only the SDK itself may send them."""


class Criteria(TypedDict, total=False):
    """The keywords of a selector. A time must have a time zone."""

    tenant: str | None
    status: State | Sequence[State] | None
    model: str | None
    batch: str | None
    custom_id: str | None
    metadata: Mapping[str, str | float | bool] | None
    created_after: datetime | str | None
    created_before: datetime | str | None


class Pages:
    """Pages through the requests that match a selector."""

    def __init__(self, operations: Operations, criteria: Criteria) -> None:
        self.has_more = True
        self._operations = operations
        given = {name: value for name, value in _plain(criteria).items() if value is not None}
        for key, value in given.pop("metadata", {}).items():
            if not isinstance(value, str | int | float):
                raise TypeError(f"metadata[{key!r}] must be a string, a number or a boolean.")
            given[f"{METADATA_PREFIX}{key}"] = as_text(value)
        # An empty list would vanish from the query, and so match every state.
        self._query = given | ({"status": ""} if given.get("status") == [] else {})

    def next(self) -> Operation[list[Status]]:
        page = yield from self._operations.get("/v1/requests", {"limit": _PAGE_ITEMS} | self._query)
        self.has_more = page["has_more"]
        if page["last_id"]:
            self._query["after"] = page["last_id"]
        return [Status.model_validate(item) for item in page["data"]]


def bulk_action(
    operations: Operations, action: Action, criteria: Criteria, **options: Any
) -> Operation[BulkResult]:
    """Call the route until it has no more.

    A criterion of None is sent, for the service to refuse.
    """
    body, total = _plain(criteria) | options, None
    while True:
        try:
            part = yield from operations.post(f"/v1/requests/{action}", body)
        except (UnavailableError, QueueFullError, RateLimitError, BudgetSpentError) as error:
            error.add_advice(_how_to_continue(body, total))
            if isinstance(error, UnavailableError):
                error.idempotency_key = body.get("idempotency_key")
            raise
        body["cursor"], has_more = part.pop("cursor"), part.pop("has_more")
        total = _sum(total, BulkResult.model_validate(part))
        if not has_more:
            return total


def retry(
    operations: Operations,
    criteria: Criteria,
    changes: Mapping[str, Any] | None,
    idempotency_key: str | None,
    **options: Any,
) -> Operation[BulkResult]:
    """Always send an idempotency key, so that a call whose reply was lost can be repeated."""
    key = secrets.token_hex(16) if idempotency_key is None else idempotency_key
    given = dict(changes or {})
    return bulk_action(operations, "retry", criteria, changes=given, idempotency_key=key, **options)


def _plain(criteria: Criteria) -> dict[str, Any]:
    if name := next((name for name in _PAGING if name in criteria), None):
        raise TypeError(f"{name!r} is not a selector criterion. The client pages by itself.")
    return {name: _as_json(value) for name, value in criteria.items()}


def _as_json(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    return without_numpy(list(value) if isinstance(value, set | frozenset) else value)


def _sum(earlier: BulkResult | None, later: BulkResult) -> BulkResult:
    if earlier is None:
        return later
    skipped = {reason.code: reason for reason in earlier.skipped}
    for reason in later.skipped:
        first = skipped.get(reason.code)
        count = reason.count + (first.count if first else 0)
        skipped[reason.code] = (first or reason).model_copy(update={"count": count})
    sums = {"count": earlier.count + later.count, "skipped": list(skipped.values())}
    return later.model_copy(update=sums | {"stopped_batches": earlier.stopped_batches})


def _how_to_continue(body: dict[str, Any], total: BulkResult | None) -> str:
    done = f"At least {total.count} requests were done. " if total and not total.dry_run else ""
    if key := body.get("idempotency_key"):
        return f"{done}To continue without duplicates, call again with idempotency_key={key!r}."
    return f"{done}It is safe to call again."
