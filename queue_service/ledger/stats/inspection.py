"""Read-only checks of the Postgres server and the service's role, for `doctor`."""

import asyncio
import secrets
from dataclasses import dataclass

from queue_service.base.event_loop import wait_for
from queue_service.ledger.db.database import Database, deadline
from queue_service.ledger.fleet.fleet import HAS_LEADER

_CHANNEL = "qs_doctor"

_SERVER = """
    SELECT current_setting('server_version_num')::int / 10000 AS major,
           current_user::text AS role, current_database()::text AS database,
           current_setting('server_encoding') AS encoding,
           current_setting('transaction_read_only')::bool AS is_read_only,
           ARRAY(SELECT name FROM pg_settings WHERE setting = 'off' AND name IN
                 ('fsync', 'synchronous_commit', 'full_page_writes', 'autovacuum')) AS turned_off,
           least(current_setting('max_connections')::int
                     - current_setting('superuser_reserved_connections')::int,
                 (SELECT nullif(rolconnlimit, -1) FROM pg_roles WHERE rolname = current_user),
                 (SELECT nullif(datconnlimit, -1) FROM pg_database
                  WHERE datname = current_database())) AS connections,
           EXISTS (SELECT FROM pg_tables
                   WHERE (schemaname, tablename) = ('ledger', 'alembic_version')) AS has_ledger
"""

# An identity column's sequence needs no privilege of its own.
_DENIED = """
    SELECT 'the schema ledger' FROM pg_namespace
    WHERE nspname = 'ledger' AND NOT has_schema_privilege(oid, 'USAGE')
    UNION ALL
    SELECT 'ledger.' || relname FROM pg_class c
    WHERE relnamespace = to_regnamespace('ledger') AND CASE
        WHEN relname = 'alembic_version' THEN NOT has_table_privilege(c.oid, 'SELECT')
        WHEN relkind IN ('r', 'p') THEN NOT true = ALL (
            SELECT has_table_privilege(c.oid, unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[])))
        WHEN relkind = 'S' THEN NOT has_sequence_privilege(c.oid, 'USAGE')
            AND NOT EXISTS (SELECT FROM pg_depend WHERE objid = c.oid AND deptype = 'i')
    END
"""


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerInfo:
    """The Postgres server's version and the settings that matter to the service."""

    major: int
    role: str
    database: str
    encoding: str
    is_read_only: bool
    turned_off: list[str]
    connections: int
    """The most connections that this role may have."""
    has_ledger: bool


async def server(database: Database) -> ServerInfo:
    return ServerInfo(**(await database.fetch(_SERVER))[0])


async def version(database: Database) -> str | None:
    rows = await database.fetch("SELECT version_num FROM ledger.alembic_version")
    return rows[0][0] if rows else None


async def denied(database: Database) -> list[str]:
    """Return the ledger's objects on which this role lacks a privilege that the service needs."""
    return sorted(row[0] for row in await database.fetch(_DENIED))


async def has_leader(database: Database) -> bool:
    return bool((await database.fetch(f"SELECT {HAS_LEADER}"))[0][0])


async def receives_notifications(database: Database, seconds: float) -> bool:
    """Return whether a NOTIFY sent through `url` reaches a listener on `direct_url`."""
    heard, word = asyncio.Event(), secrets.token_hex(8)

    def hear(*call: object) -> None:
        if call[-1] == word:
            heard.set()

    async with database.session() as connection:
        async with deadline():
            await connection.add_listener(_CHANNEL, hear)
        await database.fetch("SELECT pg_notify($1, $2)", _CHANNEL, word)
        await wait_for(heard, seconds)
    return heard.is_set()
