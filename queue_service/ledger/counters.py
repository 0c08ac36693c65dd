"""The count of unfinished requests, kept beside the queue so that nobody has to count it."""

from queue_service.ledger.database import Database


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
    return {tenant: count for tenant, count in await database.fetch(statement)}
