import asyncio
from uuid import uuid4

import asyncpg
import pytest
from sqlalchemy import text

from queue_service.ledger.auth.webhook_secrets import webhook_secrets
from queue_service.ledger.db import schema, tables
from queue_service.ledger.db.database import (
    SCHEMA_VERSION,
    LedgerUnavailableError,
    check_version,
    open_database,
)
from queue_service.ledger.queue import claims, counters, flows, leases, outbox
from queue_service.ledger.queue.labels import label
from queue_service.ledger.requests import statuses
from queue_service.settings import PostgresSettings, Settings
from tests.support.claiming import claim_next
from tests.support.fixtures import execute
from tests.support.ledger import fill_old_ledger
from tests.support.reading import page_of, status_of

# Postgres's own account of a schema. Alembic's comparison misses checks and index predicates.
DEFINITIONS = """
    SELECT concat_ws(' ', table_name, column_name, data_type, is_nullable,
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
    assert (await status_of(database, "default", request_id))["status"] == "queued"


FIRST_SCHEMA_ROWS = r"""
    INSERT INTO ledger.requests (id, created_at, priority, tenant, fingerprint, model, url, body)
    SELECT lpad(n::text, 32, '0')::uuid, now(), 0, 'default', '', 'chat', '/v1/embeddings',
           '{"input": "Hi"}' FROM generate_series(1, 2) n;
    INSERT INTO ledger.queue (seq, rank, priority, model, expires_at)
    VALUES (1, 1, 0, 'chat', now() + interval '600 s');
    INSERT INTO ledger.results (seq, finished_at, attempts, status, response)
    VALUES (2, now(), 1, 'succeeded', '{"choices": [{"text": "Kept"}]}');
    INSERT INTO ledger.outbox (seq, kind, destination) VALUES (2, 'webhook', 'a.example');
    INSERT INTO ledger.webhook_secrets VALUES ('default', 'whsec_b2xk');
"""


async def test_a_ledger_of_the_first_schema_opens_whole(empty):
    async with open_database(empty) as database:
        await fill_old_ledger(empty, database, "0001", FIRST_SCHEMA_ROWS)
        for use in (check_version(database), page_of(database, "default", limit=9)):
            with pytest.raises(LedgerUnavailableError, match="queue-service migrate"):
                await use
        await schema.migrate(empty)

        await check_version(database)
        [[version]] = await database.fetch("SELECT * FROM ledger.alembic_version")
        assert version == SCHEMA_VERSION
        (ended, queued), _ = await page_of(database, "default", limit=9)
        assert (ended["text"], queued["status"]) == ("Kept", "queued")
        assert (await statuses.envelope(database, "default", queued["id"]))["expires_in"] == 600
        rules = {"busy": {}, "per_destination": 1, "limit": 1, "seconds": 1}
        assert [owed.status for owed in await outbox.take(database, "webhook", **rules)] == [ended]
        secrets = await webhook_secrets(database, Settings(), ["default"])
        assert secrets == {"default": ["whsec_b2xk"]}


SECOND_SCHEMA_ROWS = """
    INSERT INTO ledger.requests (id, created_at, priority, tenant, fingerprint, model, url, body,
                                 metadata)
    SELECT lpad(n::text, 32, '0')::uuid, now(), (n = 5)::int, CASE n WHEN 4 THEN 'b' ELSE 'a' END,
           '', 'chat', '/v1/embeddings', '{}', CASE n WHEN 2 THEN '{"row": 17}'::bytea END
    FROM generate_series(1, 5) n;
    INSERT INTO ledger.queue (seq, rank, priority, model)
    SELECT seq, seq, priority, model FROM ledger.requests;
    UPDATE ledger.queue SET claim = 1, replica = gen_random_uuid(), attempts = 1 WHERE seq = 1;
    UPDATE ledger.queue SET retry_at = now(), attempts = 1 WHERE seq = 2;
    INSERT INTO ledger.counters VALUES ('chat', 'a', 3, 4), ('chat', 'b', 3, 1);
"""


async def test_a_queue_of_the_second_schema_runs_on_in_flows(empty):
    async with open_database(empty) as database:
        await fill_old_ledger(empty, database, "0002", SECOND_SCHEMA_ROWS)
        await schema.migrate(empty)

        assert await counters.unfinished_by_tenant(database) == {"a": 4, "b": 1}
        [labelled] = await database.fetch("SELECT label, seq FROM ledger.labels")
        assert tuple(labelled) == (label("a", "row", "17"), 2)
        await flows.move_heads(database, 1)
        await claims.requeue_orphans(database)
        await claims.release_postponed(database)
        holder = leases.LeaseHolder(id=uuid4(), name="one", model="chat", host="h", pid=1)
        await leases.renew(database, holder, 60)
        assert [claim.seq for claim in await claim_next(database, holder, 9)] == [5, 1, 4, 2, 3]


async def test_two_migrations_at_once_both_succeed(empty, ledger_url):
    await asyncio.gather(schema.migrate(empty), schema.migrate(empty))
    assert await definitions(empty.url.get_secret_value()) == await definitions(ledger_url)


async def test_a_migration_wins_its_deadlocks_and_spares_other_statements(empty):
    async with open_database(empty) as database:
        await fill_old_ledger(empty, database, "0007", "SELECT")
        async with database.session() as deadlocked, database.session() as reader:
            await deadlocked.execute("BEGIN; SET deadlock_timeout = '1min'; TABLE ledger.results")
            await reader.execute("BEGIN; TABLE ledger.results")
            reading = asyncio.create_task(reader.execute("SELECT pg_sleep(1); COMMIT"))
            migration = asyncio.create_task(schema.migrate(empty))
            while not await database.fetch(
                "SELECT FROM pg_locks WHERE NOT granted AND relation = 'ledger.results'::regclass"
            ):
                await asyncio.sleep(0.01)
            with pytest.raises(asyncpg.QueryCanceledError):
                await deadlocked.execute("TABLE ledger.requests")
            await asyncio.gather(reading, migration)
        await check_version(database)


async def test_a_ledger_of_a_newer_release_is_left_alone(ledger_url):
    await execute(ledger_url, "UPDATE ledger.alembic_version SET version_num = '9999'")
    with pytest.raises(LedgerUnavailableError, match="newer release"):
        await schema.migrate(PostgresSettings(url=ledger_url))


async def test_a_database_without_tables_says_to_migrate(empty):
    async with open_database(empty) as database:
        with pytest.raises(LedgerUnavailableError, match="queue-service migrate"):
            await page_of(database, "default", limit=1)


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
            "INSERT INTO ledger.results (seq, finished_at, attempts, status, response, error_code,"
            f" tenant) SELECT seq, now(), 1, {values}, tenant FROM ledger.requests"
        )
