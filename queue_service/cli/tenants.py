"""The commands that show the tenants, and what admins have done to them."""

import itertools
import json
from typing import Annotated

import typer

from queue_service.cli.options import ApiKey, Json, Url
from queue_service.cli.printing import print_json, print_table
from queue_service.protocol.admin import AuditEntry, BudgetState, TenantState
from queue_service.sdk.client import Client


def tenants(url: Url = None, api_key: ApiKey = None, as_json: Json = False) -> None:
    """Show your tenant's backlog, limits and budget.

    An admin key shows all tenants.
    """
    with Client(url, api_key) as client:
        found = client.tenants()
    if as_json:
        print_json({"data": [tenant.model_dump(mode="json") for tenant in found]})
    else:
        headings = ("tenant", "queued", "running", "weight", "share", "rate", "budget left", "keys")
        print_table(headings, map(_tenant_row, found))


def audit(
    url: Url = None,
    api_key: ApiKey = None,
    tenant: Annotated[str | None, typer.Option(help="Only actions on this tenant.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="The most actions to list.")] = 20,
    as_json: Json = False,
) -> None:
    """List what admins have done, newest first.

    This needs an admin key.
    """
    with Client(url, api_key) as client:
        found = list(itertools.islice(client.audit(tenant), limit))
    if as_json:
        print_json({"data": [entry.model_dump(mode="json") for entry in found]})
    else:
        print_table(("time", "by", "action", "tenant", "status", "details"), map(_entry_row, found))


def _tenant_row(t: TenantState) -> tuple[object, ...]:
    name = f"{t.name} (paused)" if t.paused else t.name
    share = None if t.share is None else f"{t.share:.0%}"
    backlog = f"{t.queued:,}", f"{t.running:,}"
    return (name, *backlog, f"{t.weight:g}", share, t.rate, t.budget and _left(t.budget), t.keys)


def _left(budget: BudgetState) -> str:
    if budget.unit == "tokens":
        return f"{budget.left:,.0f} of {budget.amount:,.0f} tokens"
    return f"{budget.left:,.2f} of {budget.amount:,.2f}"


def _entry_row(e: AuditEntry) -> tuple[object, ...]:
    details = json.dumps(e.details, ensure_ascii=False) if e.details else None
    return f"{e.at:%F %TZ}", e.key_name or e.key_id, e.action, e.tenant, e.status, details
