"""What a tenant's rate and budget mean for a job. This module does no I/O."""

from queue_service.base import wording
from queue_service.protocol.admin import TenantState
from queue_service.sdk.jobs.summary import Spending

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_BURST_SHARE = 0.5
"""The part of a period's requests that a batch may start at once."""


def least_seconds(tenant: TenantState | None, requests: int) -> float:
    """How long the tenant's rate takes to admit this many lines of a batch."""
    if tenant is None or tenant.rate is None:
        return 0
    count, _, unit = tenant.rate.partition("/")
    per_second = int(count) / _UNIT_SECONDS[unit.strip()[0]]
    return max(requests - max(_BURST_SHARE * int(count), 1), 0) / per_second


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
