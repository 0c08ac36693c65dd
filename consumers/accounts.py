"""Upkeep's care of what tenants have used."""

from queue_service.ledger.database import Database
from queue_service.settings import Settings


async def keep_accounts(settings: Settings, database: Database) -> None:
    pass
