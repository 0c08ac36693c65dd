"""Read the queued requests that `scheduling.prefix_order` chooses among, without their bodies."""

from collections.abc import Sequence

from queue_service.ledger.db.database import Database, columns
from queue_service.ledger.queue import flows
from queue_service.scheduling.prefix_order import (
    FIRST_REQUESTS,
    NEW_REQUESTS,
    RELATIVES,
    Candidate,
    Lookup,
    WindowQuery,
)
from queue_service.scheduling.prefixes import KEY_BYTES

_PAST_ANY_KEY = b"\xff" * (KEY_BYTES + 1)


def _described(rows: str) -> str:
    return f"""
        SELECT seq, flow, is_fresh, rank, path, extract(epoch FROM created_at)::float8
        FROM ({rows}) found,
        LATERAL (SELECT created_at FROM ledger.requests WHERE seq = found.seq LIMIT 1) r
    """


_WINDOWS = _described(f"""
    SELECT q.* FROM unnest($1::bigint[], $2::bigint[], $3::bigint[]) AS a (flow, head, tail),
    LATERAL (
        ({flows.returned("a.flow")} LIMIT {FIRST_REQUESTS})
        UNION ALL ({flows.fresh("a.flow", "a.head")} LIMIT {FIRST_REQUESTS})
        UNION ALL ({flows.fresh("a.flow", "a.tail")} DESC LIMIT {NEW_REQUESTS})
    ) q
    UNION SELECT q.* FROM unnest($4::bigint[]) AS a (seq), LATERAL ({flows.one("a.seq")}) q
""")

_RELATIVES = _described(f"""
    SELECT DISTINCT q.* FROM unnest($1::bytea[], $2::bytea[], $3::bytea[]) AS a (path, low, high),
    LATERAL (
        ({flows.ready("path >= a.path AND path < a.high")} ORDER BY path LIMIT {RELATIVES})
        UNION ALL
        ({flows.ready("path >= a.low AND path < a.path")} ORDER BY path DESC LIMIT {RELATIVES})
    ) q
""")


async def windows(database: Database, queries: Sequence[WindowQuery]) -> dict[int, list[Candidate]]:
    """Return the answer to each query, by flow."""
    ranges = columns((query.flow, query.head, query.tail) for query in queries)
    seqs = [seq for query in queries for seq in query.seqs]
    found: dict[int, list[Candidate]] = {query.flow: [] for query in queries}
    for row in await database.fetch(_WINDOWS, *ranges, seqs, keep_plan=True):
        found[row["flow"]].append(Candidate(*row))
    return found


async def relatives(database: Database, lookups: Sequence[Lookup]) -> list[Candidate]:
    """Return what the lookups find, in any flow of the same tenant and model."""
    ranges = columns((each.path, each.prefix, each.prefix + _PAST_ANY_KEY) for each in lookups)
    return [Candidate(*row) for row in await database.fetch(_RELATIVES, *ranges, keep_plan=True)]
