"""Settings for the ledger's tests, and a way to build a ledger of an earlier schema."""

from alembic import command
from sqlalchemy import text

from queue_service.ledger.db import schema
from queue_service.settings import parse_settings
from tests.support.service import simulated

SETTINGS = parse_settings({"default_model": "chat", "models": [simulated(), simulated("other")]})


async def fill_old_ledger(settings, database, version, rows):
    async with schema.connect(settings).begin() as connection:
        await connection.execute(text("CREATE SCHEMA ledger"))
        await connection.run_sync(lambda c: command.upgrade(schema.alembic_config(c), version))
    async with database.session() as connection:
        await connection.execute(rows)
