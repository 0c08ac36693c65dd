"""The route that shows each tenant's backlog, limits and keys."""

from collections import Counter
from dataclasses import asdict
from datetime import timedelta
from typing import Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel

from queue_service.api.reads.tenants import all_tenants
from queue_service.api.services import ServicesDep
from queue_service.ledger.auth import keys
from queue_service.ledger.auth.keys import Caller
from queue_service.ledger.db.database import Database
from queue_service.ledger.fleet import fleet
from queue_service.ledger.queue import pauses, usage
from queue_service.ledger.tenants import budgets
from queue_service.ledger.tenants.budgets import Balance
from queue_service.protocol.admin import BudgetState, TenantState

router = APIRouter(tags=["admin"])

_HOUR = timedelta(hours=1)


class Tenants(BaseModel):
    """A list of tenants."""

    object: Literal["list"] = "list"
    data: list[TenantState]


@router.get("/v1/tenants")
async def list_tenants(request: Request, services: ServicesDep) -> Tenants:
    """List tenants.

    Returns the backlog, limits and budget of the key's tenant. An admin key gets all tenants, in
    order of name.
    """
    caller: Caller = request.auth
    settings, database = services.settings, services.database
    names = sorted(await all_tenants(settings, database)) if caller.admin else [caller.tenant]
    queued, running = Counter[str](), Counter[str]()
    for backlog in await fleet.backlog_by_tenant(database):
        queued[backlog.tenant] += backlog.queued
        running[backlog.tenant] += backlog.running
    every_pause = await pauses.overlapping(database, pauses.Scope())
    paused = {p.tenant for p in every_pause if not (p.model or p.source or p.batch)}
    shares = await _shares(database, names) if caller.admin else {}
    balances, key_counts = await budgets.read(database), await keys.live_counts(database)
    return Tenants(
        data=[
            TenantState(
                name=name,
                queued=queued[name],
                running=running[name],
                paused=not paused.isdisjoint({name, None}),
                share=shares.get(name),
                budget=_budget(balances[name]) if name in balances else None,
                keys=key_counts.get(name, 0),
                **settings.tenant(name).model_dump(include={"weight", "models", "rate"}),
            )
            for name in names
        ]
    )


async def _shares(database: Database, names: list[str]) -> dict[str, float]:
    hour = database.clock.now().replace(minute=0, second=0, microsecond=0)
    used = await usage.spent(database, dict.fromkeys(names, (hour - _HOUR, hour + _HOUR)), {})
    total = sum(tokens for tokens, _ in used.values()) or 1
    return dict.fromkeys(names, 0.0) | {n: round(its[0] / total, 4) for n, its in used.items()}


def _budget(balance: Balance) -> BudgetState:
    figures = {name: value for name, value in asdict(balance).items() if name != "tenant"}
    return BudgetState(**figures, left=max(balance.amount - balance.spent, 0))
