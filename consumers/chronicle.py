"""Upkeep's samples of each model's queue."""

from queue_service.ledger.database import Database


async def keep_history(database: Database) -> None:
    pass
