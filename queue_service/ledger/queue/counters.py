"""Counters for each flow, so that nothing has to count the queue's rows."""

from collections.abc import Collection

from queue_service.ledger.db.database import Database
from queue_service.protocol import ids

COUNTED = "ledger.counters c JOIN ledger.flows f ON f.id = c.flow"

_UNFINISHED = f"SELECT tenant, sum(unfinished)::bigint FROM {COUNTED} GROUP BY tenant"

# It keeps its plan, or the API's connections would switch modes around every submit.
_UNFINISHED_AND_ARRIVED = """
    SELECT ARRAY(
               SELECT (tenant, coalesce(sum(its.count), 0)::bigint) FROM ledger.flows f,
               LATERAL (SELECT sum(unfinished) FROM ledger.counters WHERE flow = f.id) its (count)
               GROUP BY tenant
           ),
           ARRAY(SELECT (tenant, id) FROM ledger.requests WHERE id = ANY ($1)),
           ARRAY(SELECT (tenant, id) FROM ledger.tombstones WHERE id = ANY ($1) AND kind = 'erased')
"""


def count_admitted(rows: str) -> str:
    """SQL that counts `rows`, which have a flow, as admitted."""
    return _add(rows, "count(*), count(*), 0, 0")


def count_ended(rows: str) -> str:
    """SQL that counts `rows` as ended. They have a flow, and tokens if a replica ended them."""
    return _add(rows, "0, -count(*), count(tokens), coalesce(sum(tokens), 0)")


def _add(rows: str, changes: str) -> str:
    """Build the upsert. Its row order keeps two writers on one shard from deadlocking."""
    return f"""
        INSERT INTO ledger.counters AS c (flow, shard, admitted, unfinished, served, tokens)
        SELECT flow, pg_backend_pid() % 16, {changes} FROM {rows}
        WHERE flow IS NOT NULL GROUP BY flow ORDER BY flow
        ON CONFLICT (flow, shard) DO UPDATE
        SET admitted = c.admitted + excluded.admitted,
            unfinished = c.unfinished + excluded.unfinished,
            served = c.served + excluded.served, tokens = c.tokens + excluded.tokens
    """


async def unfinished_by_tenant(database: Database) -> dict[str, int]:
    return dict(await database.fetch(_UNFINISHED))


async def unfinished_and_arrived(
    database: Database, request_ids: Collection[str]
) -> tuple[dict[str, int], list[tuple[str, str]]]:
    """Return each tenant's count, and the tenant and id of each given request that has arrived."""
    asked = list(map(ids.to_hex, request_ids))
    [(counts, kept, erased)] = await database.fetch(_UNFINISHED_AND_ARRIVED, asked, keep_plan=True)
    return dict(counts), [(tenant, ids.from_hex(found.hex)) for tenant, found in kept + erased]
