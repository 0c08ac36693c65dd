"""Postgres samples rows into pg_statistic, where an erasure would leave them."""

import asyncio
import secrets
from urllib.parse import urlsplit

import asyncpg
import pytest

from queue_service.ledger.db import schema
from queue_service.ledger.db.database import open_database
from queue_service.settings import PostgresSettings
from tests.support.fixtures import execute
from tests.support.ledger import fill_old_ledger

# A new column of text or bytes belongs here only if no user's content or secret can be in it.
# Otherwise its migration needs `ALTER COLUMN … SET STATISTICS 0`.
NO_CONTENT_ANYWHERE = {"tenant", "model", "batch_id", "source", "status", "kind", "trace"}
NO_CONTENT = {
    "alembic_version": "version_num",
    "api_keys": "id hash name hint",
    "audit": "key_id",
    "budgets": "unit",
    "batches": "id endpoint input_file_id completion_window run_order retry_of only_file_id "
    "output_file_id error_file_id key_id",
    "checkpoints": "lineage",
    "file_parts": "file_id",
    "files": "id purpose location",
    "flows": "adapter",
    "outbox": "destination",
    "outlooks": "figures",
    "pinned_revisions": "weights revision commit_hash",
    "plans": "figures",
    "positions": "topic generation",
    "replicas": "name host state revision server",
    "requests": "url results_topic",
    "results": "revision error_code",
    "settings_problems": "name",
    "signing_keys": "purpose",
    "upload_keys": "key file_id",
}

SAMPLED = """
    SELECT relname, attname FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
    WHERE relnamespace = 'ledger'::regnamespace AND relkind = 'r' AND attnum > 0
      AND NOT attisdropped AND attstattarget IS DISTINCT FROM 0
      AND format_type(atttypid, NULL) ~ 'text|char|bytea|json|xml'
"""

ROWS = """
    INSERT INTO ledger.requests (id, created_at, priority, tenant, fingerprint, model, url, body,
                                 custom_id, metadata)
    SELECT gen_random_uuid(), now(), 0, 'a', '', 'chat', '/v1/embeddings', 'private', 'private',
           'private' FROM generate_series(1, 9);
    INSERT INTO ledger.results (seq, finished_at, attempts, status, response, tenant)
    SELECT seq, now(), 1, 'succeeded', 'private', 'a' FROM ledger.requests;
    ANALYZE ledger.requests, ledger.results;
"""

LEAKS = """
    SELECT attname FROM pg_stats s WHERE schemaname = 'ledger'
      AND s::text ~ ('private|' || encode('private', 'hex'))
"""


async def test_no_column_with_content_is_sampled(ledger_url):
    sampled = await execute(ledger_url, SAMPLED)
    assert len(sampled) > 40
    assert [
        f"{table}.{column}"
        for table, column in sampled
        if column not in {*NO_CONTENT_ANYWHERE, *NO_CONTENT.get(table, "").split()}
    ] == []


@pytest.fixture
def admin(new_database):
    return new_database()


async def test_a_plain_owner_removes_old_samples_even_through_a_deadlock(admin):
    role = f"owner_{secrets.token_hex(4)}"
    parts = urlsplit(admin)
    await execute(admin, f"CREATE ROLE {role} LOGIN PASSWORD 'p'")
    await execute(admin, f"ALTER DATABASE {parts.path[1:]} OWNER TO {role}")
    url = parts._replace(netloc=f"{role}:p@{parts.netloc.rpartition('@')[2]}").geturl()
    settings = PostgresSettings(url=url)
    async with open_database(settings) as database:
        await fill_old_ledger(settings, database, "0007", ROWS)
    leaks = {row[0] for row in await execute(url, LEAKS)}
    assert leaks == {"body", "custom_id", "metadata", "response"}

    worker = await asyncpg.connect(admin)
    await worker.execute("BEGIN; SET deadlock_timeout = '1min'; SELECT FROM ledger.results")
    migration = asyncio.create_task(schema.migrate(settings))
    waiting = "SELECT FROM pg_locks WHERE NOT granted AND relation = 'ledger.results'::regclass"
    while not await worker.fetch(waiting):
        await asyncio.sleep(0.01)
    await worker.execute("SELECT FROM ledger.requests; COMMIT")
    await worker.close()
    await migration

    assert await execute(url, LEAKS) == []
    await execute(url, "ANALYZE ledger.requests, ledger.results")
    assert await execute(url, LEAKS) == []
    kept = (
        "SELECT count(*) FROM ledger.requests JOIN ledger.results USING (seq) WHERE body = response"
    )
    assert (await execute(url, kept))[0][0] == 9
    storage = "SELECT FROM pg_attribute WHERE attname = 'data' AND attstorage = 'e'"
    assert await execute(url, storage)
