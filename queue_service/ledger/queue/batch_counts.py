"""Each batch's counts of lines and tokens, updated by the statement that ends its lines."""

from queue_service.protocol.usage import Usage

_COUNTS = ("completed", "failed", *Usage._fields)


def count_lines(rows: str, after: str) -> str:
    """SQL that adds `rows`, which have a batch, a status and a usage array, to the counts.

    It runs after the CTE `after`, so that all writers lock the two tables in the same order.
    """
    used = ", ".join(f"coalesce(sum(usage[{n + 1}]), 0)" for n in range(len(Usage._fields)))
    return f"""
        INSERT INTO ledger.tallies AS t (batch_id, shard, {", ".join(_COUNTS)})
        SELECT batch_id, pg_backend_pid() % 16, count(*) FILTER (WHERE status = 'succeeded'),
               count(*) FILTER (WHERE status <> 'succeeded'), {used}
        FROM {rows} WHERE batch_id IS NOT NULL AND (SELECT count(*) FROM {after}) >= 0
        GROUP BY batch_id ORDER BY batch_id
        ON CONFLICT (batch_id, shard) DO UPDATE
        SET {", ".join(f"{name} = t.{name} + excluded.{name}" for name in _COUNTS)}
    """


def totals(batch_id: str) -> str:
    """SQL for one row with a batch's counts."""
    sums = ", ".join(f"coalesce(sum({name}), 0)::bigint AS {name}" for name in _COUNTS)
    return f"SELECT {sums} FROM ledger.tallies WHERE batch_id = {batch_id}"
