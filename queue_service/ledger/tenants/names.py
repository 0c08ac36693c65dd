"""The tenants that the ledger knows."""

from queue_service.ledger.db.database import Database

_NAMES = """
    SELECT tenant FROM ledger.api_keys UNION SELECT tenant FROM ledger.flows
    UNION SELECT tenant FROM ledger.usage_totals
"""


async def read(database: Database) -> set[str]:
    """Return the tenants that have had a key or work."""
    return {row["tenant"] for row in await database.fetch(_NAMES)}
