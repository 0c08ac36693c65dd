import asyncio

import asyncpg
import pytest
from sqlalchemy import text

from queue_service.ledger import schema, statuses, tables
from queue_service.ledger.database import LedgerUnavailableError, open_database
from queue_service.settings import PostgresSettings
from tests.fixtures import execute

# Postgres's own account of a schema. Alembic's comparison misses checks and index predicates.
DEFINITIONS = """
    SELECT concat_ws(' ', table_name, column_name, ordinal_position, data_type, is_nullable,
                     column_default, is_identity)
    FROM information_schema.columns WHERE table_schema = 'ledger'
    UNION ALL SELECT indexdef FROM pg_indexes WHERE schemaname = 'ledger'
    UNION ALL SELECT conname || ' ' || pg_get_constraintdef(oid) FROM pg_constraint
    WHERE connamespace = 'ledger'::regnamespace
    UNION ALL SELECT sequencename FROM pg_sequences WHERE schemaname = 'ledger'
"""


@pytest.fixture
def empty(new_database):
    return PostgresSettings(url=new_database())


async def definitions(url):
    return {row[0] for row in await execute(url, DEFINITIONS) if "alembic_version" not in row[0]}


async def test_migrations_build_exactly_the_tables(ledger_url, empty):
    async with schema.connect(empty).begin() as connection:
        await connection.execute(text("CREATE SCHEMA ledger"))
        await connection.run_sync(tables.metadata.create_all)
    declared = await definitions(empty.url.get_secret_value())
    assert any("queue_ready" in line for line in declared)
    assert await definitions(ledger_url) == declared


async def test_migrating_again_keeps_the_data(database, ledger_url, admit):
    [request_id] = await admit({})
    await schema.migrate(PostgresSettings(url=ledger_url))
    assert (await statuses.get(database, "default", request_id))["status"] == "queued"


async def test_two_migrations_at_once_both_succeed(empty, ledger_url):
    await asyncio.gather(schema.migrate(empty), schema.migrate(empty))
    assert await definitions(empty.url.get_secret_value()) == await definitions(ledger_url)


async def test_a_ledger_of_a_newer_release_is_left_alone(ledger_url):
    await execute(ledger_url, "UPDATE ledger.alembic_version SET version_num = '9999'")
    with pytest.raises(LedgerUnavailableError, match="newer release"):
        await schema.migrate(PostgresSettings(url=ledger_url))


async def test_a_database_without_tables_says_to_migrate(empty):
    async with open_database(empty) as database:
        with pytest.raises(LedgerUnavailableError, match="queue-service migrate"):
            await statuses.page(database, "default", limit=1)


@pytest.mark.parametrize(
    "values",
    [
        "'running', NULL, 'code'",
        "'succeeded', NULL, NULL",
        "'failed', NULL, NULL",
        "'failed', '', 'c'",
    ],
)
async def test_the_database_refuses_an_impossible_result(database, admit, values):
    await admit({})
    with pytest.raises(asyncpg.CheckViolationError):
        await database.fetch(
            "INSERT INTO ledger.results (seq, finished_at, attempts, status, response, error_code) "
            f"SELECT seq, now(), 1, {values} FROM ledger.requests"
        )
