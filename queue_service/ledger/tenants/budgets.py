"""What each tenant has spent of its budget. Maintenance counts it, and claims and the API read it.

`flows.PAUSED` holds for a tenant whose budget is spent, so no request's row changes.
"""

from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass
from datetime import datetime

from queue_service.ledger.db.database import BUDGET_LOCK, Database, columns
from queue_service.ledger.queue import flows, outbox

_COLUMNS = "tenant, unit, amount, spent, resets_at"

_STORE = f"""
    WITH dropped AS (DELETE FROM ledger.budgets WHERE tenant = ANY ($1::text[]))
    INSERT INTO ledger.budgets ({_COLUMNS})
    SELECT * FROM unnest($2::text[], $3::text[], $4::float8[], $5::float8[], $6::timestamptz[])
    ON CONFLICT (tenant) DO UPDATE SET (unit, amount, spent, resets_at)
        = (excluded.unit, excluded.amount, excluded.spent, excluded.resets_at)
"""


@dataclass(frozen=True, slots=True)
class Balance:
    """A tenant's budget in its current period."""

    tenant: str
    unit: str
    """`tokens` or `cost`."""
    amount: float
    spent: float
    resets_at: datetime


Alerts = Callable[[Balance | None, Balance], list[outbox.Alert]]
"""Returns the webhooks that a change of a balance calls for."""


async def read(database: Database, *, only_spent: bool = False) -> dict[str, Balance]:
    which = flows.IS_SPENT if only_spent else "true"
    rows = await database.fetch(f"SELECT {_COLUMNS} FROM ledger.budgets WHERE {which}")
    return {row["tenant"]: Balance(*row) for row in rows}


async def store(database: Database, balances: Mapping[str, Balance], alerts: Alerts) -> None:
    """Replace all balances. Their alerts are queued in the same transaction, and so only once."""
    async with database.transaction(BUDGET_LOCK) as connection:
        rows = await connection.fetch(f"SELECT {_COLUMNS} FROM ledger.budgets")
        before = {row["tenant"]: Balance(*row) for row in rows}
        changed = [new for tenant, new in balances.items() if new != before.get(tenant)]
        if (dropped := list(before.keys() - balances.keys())) or changed:
            await connection.execute(_STORE, dropped, *(columns(map(astuple, changed)) or [()] * 5))
        due = [alert for new in changed for alert in alerts(before.get(new.tenant), new)]
        await outbox.add_alerts(connection, due)
