"""SQL for the `seq`s of unfinished requests, without reading another tenant's backlog."""

from queue_service.ledger.queue import flows

_FEW_FLOWS = 32


def running() -> str:
    """SQL for all tenants' running requests, whose number is limited by the fleet's size."""
    return _all_with("replica")


def queued(of_flows: str, before: str, size: int, otherwise: str) -> str:
    """SQL for at least the newest `size` queued requests below `before`, in matching flows.

    If so many flows match that reading the whole queue is cheaper, it runs `otherwise`.
    """

    def ready(which: str) -> str:
        return f"""
            SELECT seq FROM ledger.queue
            WHERE flow = f.id AND claim IS NULL AND retry_at IS NULL AND {which}
            ORDER BY rank DESC LIMIT {size}
        """

    return f"""
        WITH own AS MATERIALIZED (
            SELECT id, head FROM ledger.flows WHERE {of_flows} LIMIT {_FEW_FLOWS + 1}
        ), few (is_so) AS (SELECT count(*) <= {_FEW_FLOWS} FROM own)
        SELECT seq FROM (
            SELECT seq FROM own f, LATERAL (
                ({ready(f"is_fresh AND rank >= f.head AND rank < ({_rank_at(before)})")})
                UNION ALL ({ready(f"NOT is_fresh AND seq + 0 < {before}")})
            ) ready
            UNION ALL {_all_with("retry_at")}
        ) by_flow WHERE (SELECT is_so FROM few)
        UNION ALL
        SELECT seq FROM ({otherwise}) whole WHERE NOT (SELECT is_so FROM few)
    """


def _all_with(column: str) -> str:
    return f"SELECT unnest(ARRAY(SELECT seq FROM ledger.queue WHERE {column} IS NOT NULL)) AS seq"


def _rank_at(seq: str) -> str:
    """SQL for the rank in the flow `f` that separates its fresh rows before `seq` from the rest.

    A flow's index has ranks and no `seq`, but the two grow together, so a binary search finds it.
    """
    return f"""
        WITH RECURSIVE halves (low, high) AS (
            SELECT f.head, {flows.tail("f.id")}
            UNION ALL
            SELECT CASE WHEN probe.seq < {seq} THEN probe.rank + 1 ELSE low END,
                   CASE WHEN probe.seq < {seq} THEN high ELSE (low + high) / 2 END
            FROM halves LEFT JOIN LATERAL (
                SELECT seq, rank FROM ledger.queue
                WHERE flow = f.id AND is_fresh AND claim IS NULL AND retry_at IS NULL
                  AND rank >= (low + high) / 2 AND rank < high
                ORDER BY rank LIMIT 1
            ) probe ON true
            WHERE low < high
        )
        SELECT max(low) FROM halves
    """
