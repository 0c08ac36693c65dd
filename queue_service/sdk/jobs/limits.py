"""What a tenant's rate and budget mean for a job. This module does no I/O."""

from queue_service.base import wording
from queue_service.protocol.admin import TenantState
from queue_service.protocol.rates import Rate
from queue_service.sdk.jobs.summary import Spending


def least_seconds(tenant: TenantState | None, requests: int) -> float:
    """How long the tenant's rate takes to admit this many lines of a batch."""
    if tenant is None or tenant.rate is None:
        return 0
    rate = Rate.parse(tenant.rate)
    return max(requests - rate.bulk_burst, 0) / rate.per_second


def rate_note(tenant: TenantState | None, requests: int) -> str | None:
    if tenant is None or not (seconds := least_seconds(tenant, requests)):
        return None
    return (
        f"At the tenant's rate of {tenant.rate}, {requests:,} requests take at least "
        f"{wording.duration(seconds)}."
    )


def budget_note(tenant: TenantState | None, expected: Spending) -> str | None:
    if tenant is None or (budget := tenant.budget) is None:
        return None
    is_tokens = budget.unit == "tokens"
    if (expected.tokens if is_tokens else expected.cost or 0) <= budget.left:
        return None
    left = f"{budget.left:,.0f} tokens" if is_tokens else f"{budget.left:,.2f}"
    return (
        f"The tenant's budget has {left} left, which is too little. A run would stop partway, and "
        f"wait until {budget.resets_at:%F %R} UTC or until the budget is raised."
    )
