"""Tokens and cost."""

import base64
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import orjson
from fastapi import APIRouter, Request
from pydantic import Field, TypeAdapter

from queue_service.api.incoming import read_query
from queue_service.api.services import Using
from queue_service.api.usage_schemas import UsageFigures, UsageGroup, UsageQuery, UsageReport
from queue_service.envelope import RefusedError
from queue_service.ledger import usage
from queue_service.ledger.keys import Caller
from queue_service.usage import Usage

router = APIRouter(tags=["usage"])

_USUAL_RANGE = timedelta(days=30)
_EPOCH = datetime.fromtimestamp(0, UTC)
_HOUR = timedelta(hours=1)

_Name = Annotated[str, Field(pattern=r"^[^\x00]*$")]
_PLACE = TypeAdapter(tuple[Annotated[int, Field(ge=0, lt=1 << 40)], _Name, _Name, _Name])


@router.get("/v1/usage", openapi_extra={"parameters": UsageQuery.parameters()})
async def get_usage(request: Request, services: Using) -> UsageReport:
    """Tokens and cost of the requests that have ended. An admin key gets every tenant's."""
    query = read_query(request, UsageQuery, repeatable="group_by")
    since, until = _range(query)
    question = usage.Question(
        group_by=query.group_by,
        since=since,
        until=until,
        tenant=_tenant(query.tenant, request.auth),
        model=query.model,
        batch=query.batch,
        after=_read_place(query.after) if query.after else None,
        limit=query.limit + 1,
    )
    total, rows = await usage.report(services.database, question, services.settings.prices)
    page, has_more = rows[: query.limit], len(rows) > query.limit
    return UsageReport(
        since=since,
        until=until,
        group_by=query.group_by,
        data=[_group(row) for row in page],
        total=UsageFigures(**_figures(total)),
        has_more=has_more,
        next=_write_place(page[-1]) if has_more else None,
    )


def _tenant(asked: str | None, caller: Caller) -> str | None:
    if caller.admin:
        return asked
    if asked not in (None, caller.tenant):
        message = "Another tenant's usage needs an admin key."
        raise RefusedError("admin_required", message, param="tenant", http_status=403)
    return caller.tenant


def _range(query: UsageQuery) -> tuple[datetime, datetime]:
    # The database's clock gives a request its hour, and may be a little ahead of this one.
    until = query.until or datetime.now(UTC) + timedelta(minutes=1)
    if query.since and query.until and query.since > query.until:
        raise RefusedError("invalid_request", "since: must not be after `until`.", param="since")
    until += (_EPOCH - until) % _HOUR
    since = query.since or (_EPOCH if query.batch else until - _USUAL_RANGE)
    return since - (since - _EPOCH) % _HOUR, until


def _figures(row: Any) -> dict[str, Any]:
    counts = {name: row[name] or 0 for name in (*usage.ENDINGS, *Usage._fields, "unpriced_tokens")}
    return counts | {
        "requests": sum(counts[status] for status in usage.ENDINGS),
        "total_tokens": counts["input_tokens"] + counts["output_tokens"],
        "cost": row["cost"],
    }


def _group(row: Any) -> UsageGroup:
    return UsageGroup(
        start=datetime.fromtimestamp(row["start"], UTC) if row["start"] else None,
        tenant=row["tenant"] or None,
        model=row["model"] or None,
        batch_id=row["batch"] or None,
        **_figures(row),
    )


def _write_place(row: Any) -> str:
    return base64.urlsafe_b64encode(orjson.dumps([row[n] for n in usage.Place._fields])).decode()


def _read_place(text: str) -> usage.Place:
    try:
        return usage.Place(*_PLACE.validate_json(base64.urlsafe_b64decode(text)))
    except ValueError:
        message = "after: must be the `next` of an earlier page."
        raise RefusedError("invalid_request", message, param="after") from None
