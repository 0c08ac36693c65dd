"""Hold tenants to their budgets and rate limits, without a query for each submit."""

import asyncio
from collections.abc import Sequence

from queue_service.base.event_loop import every
from queue_service.ledger.db.database import Database, LedgerUnavailableError
from queue_service.ledger.tenants import budgets
from queue_service.ledger.tenants.budgets import Balance
from queue_service.ledger.tenants.rates import Bucket, RateLimiter
from queue_service.protocol.envelope import RefusedError
from queue_service.protocol.failures import BUDGET_SPENT, RATE_LIMITED
from queue_service.settings.live import LiveSettings

_POLL_SECONDS = 1


class TenantLimits:
    """Decides which submits a tenant's budget and rate allow."""

    def __init__(self, live: LiveSettings, database: Database) -> None:
        self._live = live
        self._database = database
        self._rates = RateLimiter(database)
        self._spent: dict[str, Balance] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._rates.run())
            await every(_POLL_SECONDS, self._read_budgets, ignore=(LedgerUnavailableError,))

    async def refusals(self, tenant: str, request_ids: Sequence[str]) -> dict[str, RefusedError]:
        """Count new requests against the rate, and return a refusal for each that is over."""
        if refusal := self.budget_refusal(tenant):
            return dict.fromkeys(request_ids, refusal)
        limits = self._live.current.tenant(tenant)
        if limits.parsed_rate is None or not request_ids:
            return {}
        allowed = await self._rates.take(tenant, limits.parsed_rate, len(request_ids))
        if allowed == len(request_ids):
            return {}
        message = (
            f"This tenant is over its limit of {limits.rate} (the setting tenants.{tenant}.rate). "
            "Submit again after the seconds in Retry-After."
        )
        refusal = RefusedError(RATE_LIMITED, message, http_status=429)
        return dict.fromkeys(request_ids[allowed:], refusal)

    async def refund(self, tenant: str, count: int) -> None:
        """Return to the rate what `refusals` took for requests that could not be written."""
        if rate := self._live.current.tenant(tenant).parsed_rate:
            await self._rates.spend(tenant, rate, -count)

    def budget_refusal(self, tenant: str) -> RefusedError | None:
        reason = self.why_held(tenant)
        return RefusedError(BUDGET_SPENT, reason, http_status=429) if reason else None

    def why_held(self, tenant: str) -> str | None:
        """Why the tenant's work waits, if its budget is spent."""
        balance = self._spent.get(tenant)
        if balance and balance.resets_at > self._database.clock.now():
            return _describe(balance)
        return None

    def bucket(self, tenant: str) -> Bucket | None:
        rate = self._live.current.tenant(tenant).parsed_rate
        return self._rates.bucket(tenant, rate) if rate else None

    async def _read_budgets(self) -> None:
        tenants = {name for name, its in self._live.current.tenants.items() if its.budget}
        spent = await budgets.read(self._database, only_spent=True) if tenants else {}
        self._spent = {name: spent[name] for name in tenants & spent.keys()}


def _describe(balance: Balance) -> str:
    amount = f"{balance.amount:,.0f} tokens" if balance.unit == "tokens" else f"{balance.amount:,}"
    return (
        f"The tenant has spent its budget of {amount}. Its work goes on at "
        f"{balance.resets_at:%F %R} UTC, or when tenants.{balance.tenant}.budget is raised."
    )
