"""The count of unfinished requests, kept beside the queue so that nobody has to count it."""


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
