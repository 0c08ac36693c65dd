"""The route that reports tokens and cost."""

import base64
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import orjson
from fastapi import APIRouter, Request, Response
from pydantic import Field, TypeAdapter

from queue_service.api.http.incoming import read_query
from queue_service.api.reads.models import listed_name
from queue_service.api.services import Services, ServicesDep
from queue_service.api.usage.schemas import UsageFigures, UsageGroup, UsageQuery, UsageReport
from queue_service.api.usage.tables import to_csv
from queue_service.base import wording
from queue_service.base.event_loop import cooperative
from queue_service.ledger.auth import keys
from queue_service.ledger.auth.keys import Caller
from queue_service.ledger.queue import usage
from queue_service.protocol.accounts import KEY
from queue_service.protocol.envelope import RefusedError
from queue_service.protocol.selector import METADATA_PREFIX
from queue_service.protocol.status import END_STATES
from queue_service.protocol.usage import Usage
from queue_service.settings import Settings
from queue_service.settings.durations import calendar_period

router = APIRouter(tags=["usage"])

MAX_CSV_GROUPS = 100_000

_DEFAULT_RANGE = timedelta(days=30)
_EPOCH = datetime.fromtimestamp(0, UTC)
_HOUR = timedelta(hours=1)

_Name = Annotated[str, Field(pattern=r"^[^\x00]*$")]
_CURSOR = TypeAdapter(
    tuple[Annotated[int, Field(ge=0, lt=1 << 40)], _Name, _Name, _Name, list[_Name]]
)


@router.get(
    "/v1/usage",
    response_model=UsageReport,
    responses={200: {"content": {"text/csv": {}}}},
    openapi_extra={"parameters": UsageQuery.parameters()},
)
async def get_usage(request: Request, services: ServicesDep) -> UsageReport | Response:
    """Get usage.

    Returns the tokens and cost of requests that have ended. An admin key gets those of all tenants.
    """
    query, settings = read_query(request, UsageQuery, repeatable="group_by"), services.settings
    since, until = _range(query, services.database.clock.now())
    limit = MAX_CSV_GROUPS if query.format == "csv" else query.limit
    question = usage.ReportQuery(
        group_by=query.group_by,
        by_account=_account_names(query.group_by, settings),
        since=since,
        until=until,
        tenant=_tenant(query.tenant, request.auth),
        model=query.model and listed_name(query.model, request.auth, settings),
        batch=query.batch,
        after=_read_cursor(query.after) if query.after else None,
        limit=limit + 1,
    )
    total, rows = await usage.report(services.database, question, settings.all_prices)
    page, has_more = rows[:limit], len(rows) > limit
    if query.format == "csv" and has_more:
        message = f"The report has over {limit:,} rows. Ask for less time, or fewer groupings."
        raise RefusedError("report_too_large", message, param="group_by")
    groups = await _groups(services, request.auth, question, page)
    if query.format == "csv":
        return Response(await to_csv(query.group_by, groups), media_type="text/csv")
    return UsageReport(
        since=since,
        until=until,
        group_by=query.group_by,
        data=groups,
        total=UsageFigures(**_figures(total)),
        has_more=has_more,
        next=_write_cursor(page[-1]) if has_more else None,
    )


def _account_names(group_by: list[str], settings: Settings) -> list[str]:
    counted = [KEY, *(METADATA_PREFIX + name for name in settings.usage_metadata)]
    for name in group_by:
        if name.startswith(METADATA_PREFIX) and name not in counted:
            message = (
                f"group_by: usage is not counted by {wording.quoted(name)}. The setting "
                f"usage_metadata has: {', '.join(settings.usage_metadata) or 'nothing'}."
            )
            raise RefusedError("invalid_request", message, param="group_by")
    return [name for name in group_by if name in counted]


def _tenant(asked: str | None, caller: Caller) -> str | None:
    if caller.admin:
        return asked
    if asked not in (None, caller.tenant):
        message = "Another tenant's usage needs an admin key."
        raise RefusedError("admin_required", message, param="tenant", http_status=403)
    return caller.tenant


def _range(query: UsageQuery, now: datetime) -> tuple[datetime, datetime]:
    if query.month:
        if query.since or query.until:
            message = "month: give either this, or `since` and `until`."
            raise RefusedError("invalid_request", message, param="month")
        return calendar_period("month", datetime.fromisoformat(f"{query.month}-01T00:00Z"))
    # Postgres's clock, which stamps usage, may be slightly ahead of `now`.
    until = query.until or now + timedelta(minutes=1)
    if query.since and query.until and query.since > query.until:
        raise RefusedError("invalid_request", "since: must not be after `until`.", param="since")
    until += (_EPOCH - until) % _HOUR
    since = query.since or (_EPOCH if query.batch else until - _DEFAULT_RANGE)
    return since - (since - _EPOCH) % _HOUR, until


def _figures(row: Any) -> dict[str, Any]:
    counts = {
        name: row[name] or 0 for name in (*END_STATES, *Usage._fields, "unpriced_tokens", "on_time")
    }
    return counts | {
        "requests": sum(counts[status] for status in END_STATES),
        "total_tokens": counts["input_tokens"] + counts["output_tokens"],
        "cost": row["cost"],
    }


async def _groups(
    services: Services, caller: Caller, question: usage.ReportQuery, rows: list[Any]
) -> list[UsageGroup]:
    key_names: dict[str | None, str | None] = {}
    if KEY in question.by_account:
        visible = await keys.listed(services.database, None if caller.admin else caller.tenant)
        key_names = {key.id: key.name for key in visible}
    groups = []
    async for row in cooperative(rows):
        account = {
            n: value or None for n, value in zip(question.by_account, row["account"], strict=True)
        }
        key = account.pop(KEY, None)
        groups.append(
            UsageGroup(
                start=datetime.fromtimestamp(row["start"], UTC) if row["start"] else None,
                tenant=row["tenant"] or None,
                model=row["model"] or None,
                batch_id=row["batch"] or None,
                key=key,
                key_name=key_names.get(key),
                metadata={
                    name.removeprefix(METADATA_PREFIX): value for name, value in account.items()
                },
                **_figures(row),
            )
        )
    return groups


def _write_cursor(row: Any) -> str:
    values = [row[name] for name in usage.ReportCursor._fields]
    return base64.urlsafe_b64encode(orjson.dumps(values)).decode()


def _read_cursor(text: str) -> usage.ReportCursor:
    try:
        return usage.ReportCursor(*_CURSOR.validate_json(base64.urlsafe_b64decode(text)))
    except ValueError:
        message = "after: must be the `next` of an earlier page."
        raise RefusedError("invalid_request", message, param="after") from None
