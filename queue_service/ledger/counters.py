"""The count of unfinished requests, kept beside the queue so that nobody has to count it."""

from collections.abc import Collection

from queue_service import ids
from queue_service.ledger.database import Database

_UNFINISHED_AND_ARRIVED = """
    SELECT ARRAY(SELECT (tenant, sum(unfinished)::bigint) FROM ledger.counters GROUP BY tenant),
           ARRAY(SELECT (tenant, id) FROM ledger.requests WHERE id = ANY ($1)),
           ARRAY(SELECT (tenant, id) FROM ledger.tombstones WHERE id = ANY ($1) AND kind = 'erased')
"""


def add_to_counters(rows: str, sign: int) -> str:
    """A statement that adds or subtracts the number of `rows`, which have a model and a tenant.

    The order keeps two writers on one shard from deadlocking.
    """
    return f"""
        INSERT INTO ledger.counters AS c (model, tenant, shard, unfinished)
        SELECT model, tenant, pg_backend_pid() % 16, {sign} * count(*) FROM {rows}
        GROUP BY model, tenant ORDER BY model, tenant
        ON CONFLICT (model, tenant, shard) DO UPDATE
        SET unfinished = c.unfinished + excluded.unfinished
    """


async def unfinished_by_tenant(database: Database) -> dict[str, int]:
    statement = "SELECT tenant, sum(unfinished)::bigint FROM ledger.counters GROUP BY tenant"
    return dict(await database.fetch(statement))


async def unfinished_and_arrived(
    database: Database, request_ids: Collection[str]
) -> tuple[dict[str, int], list[tuple[str, str]]]:
    """Each tenant's count, and the tenant and id of each request that it already allows for."""
    asked = [ids.to_uuid(request_id) for request_id in request_ids]
    [(counts, kept, erased)] = await database.fetch(_UNFINISHED_AND_ARRIVED, asked)
    return dict(counts), [(tenant, ids.from_hex(found.hex)) for tenant, found in kept + erased]
