"""Count what tenants have spent of their budgets, and warn them."""

import hashlib
from datetime import datetime, timedelta

from queue_service.ledger.db.database import Database
from queue_service.ledger.queue import usage
from queue_service.ledger.queue.outbox import Alert
from queue_service.ledger.tenants import budgets
from queue_service.ledger.tenants.budgets import Balance
from queue_service.protocol.status import timestamp
from queue_service.settings import Settings

LEVELS = {"warning": 0.8, "exhausted": 1.0}
_SETTLED_AFTER = timedelta(minutes=5)
"""By this time after an hour's end, nothing more is booked in it."""


class BudgetCounter:
    """Sums each tenant's usage in its period. Past hours are summed only once an hour."""

    def __init__(self, settings: Settings, database: Database) -> None:
        self.budgets = {name: its.budget for name, its in settings.tenants.items() if its.budget}
        self._settings = settings
        self._prices = settings.all_prices
        self._database = database
        self._past_ranges: dict[str, tuple[datetime, datetime]] = {}
        self._past: dict[str, usage.Spent] = {}

    async def update(self) -> None:
        balances = await self._count() if self.budgets else {}
        await budgets.store(self._database, balances, self._alerts)

    async def _count(self) -> dict[str, Balance]:
        now = self._database.clock.now()
        split = (now - _SETTLED_AFTER).replace(minute=0, second=0, microsecond=0)
        periods = {name: budget.period(now) for name, budget in self.budgets.items()}
        past = {name: (start, split) for name, (start, _) in periods.items()}
        if past != self._past_ranges:
            self._past = await usage.spent(self._database, past, self._prices)
            self._past_ranges = past
        ranges = {name: (max(start, split), end) for name, (start, end) in periods.items()}
        recent = await usage.spent(self._database, ranges, self._prices)
        balances = {}
        for name, budget in self.budgets.items():
            unit = "tokens" if budget.cost is None else "cost"
            spent = sum(getattr(part[name], unit) for part in (self._past, recent) if name in part)
            balances[name] = Balance(name, unit, getattr(budget, unit), spent, periods[name][1])
        return balances

    def _alerts(self, before: Balance | None, now: Balance) -> list[Alert]:
        url = self.budgets[now.tenant].webhook or self._settings.tenant(now.tenant).webhook
        is_same = before is not None and _identity(before) == _identity(now)
        known = _levels(before) if before and is_same else []
        new = [level for level in _levels(now) if level not in known]
        return [Alert(now.tenant, url, self._status(now, level)) for level in new] if url else []

    def _status(self, balance: Balance, level: str) -> dict[str, object]:
        digest = hashlib.sha256(f"{_identity(balance)} {level}".encode()).hexdigest()
        return {
            "id": f"budget_{digest[:32]}",
            "tenant": balance.tenant,
            "status": level,
            "finished_at": timestamp(self._database.clock.now()),
            "unit": balance.unit,
            "amount": balance.amount,
            "spent": balance.spent,
            "resets_at": timestamp(balance.resets_at),
        }


def _identity(balance: Balance) -> tuple[str, str, float, float]:
    """A new period or a new amount is a new budget, with warnings of its own."""
    return balance.tenant, balance.unit, float(balance.amount), balance.resets_at.timestamp()


def _levels(balance: Balance) -> list[str]:
    return [level for level, share in LEVELS.items() if balance.spent >= share * balance.amount]
