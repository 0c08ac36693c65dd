"""The deadlines of waiting work: open batches, and a limited sample of requests that expire."""

from collections.abc import Sequence
from dataclasses import dataclass

from queue_service.ledger.db.database import Database
from queue_service.ledger.queue import batch_counts, flows

SOONEST = 256
"""How many of the requests that expire first are sampled, across all flows."""
PROBES = 8
"""How many evenly spaced requests are also sampled in each flow, after its first."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Expiry:
    """A queued request that expires in `seconds`."""

    flow: int
    ahead: int
    """The most requests that are ahead of it in its flow."""
    seconds: float


@dataclass(frozen=True, slots=True, kw_only=True)
class OpenBatch:
    """A batch whose lines may run."""

    id: str
    tenant: str
    priority: int = 0
    model: str | None
    """The model whose replicas run its lines. None if there are several."""
    lines: int
    """The lines that have not ended, admitted or not."""
    is_loaded: bool
    seconds: float


_SECONDS_LEFT = "extract(epoch FROM expires_at - now())::float8"

# A batch may name an adapter, and only its flows tell which model that runs on.
_BATCHES = f"""
    WITH queues (id, base, is_single) AS MATERIALIZED (
        SELECT batch_id, min(model), min(model) = max(model) FROM ledger.flows GROUP BY batch_id
    ), running AS (
        SELECT id, tenant, priority, is_loaded, total, expires_at,
               CASE WHEN model IS NOT NULL AND is_single IS NOT FALSE THEN coalesce(base, model)
               END AS model
        FROM ledger.batches LEFT JOIN queues USING (id)
        WHERE ended_at IS NULL AND status = 'in_progress' AND expires_at > now()
    )
    SELECT id, tenant, coalesce(priority, 0) AS priority, model, is_loaded,
           total - t.completed - t.failed AS lines, {_SECONDS_LEFT} AS seconds
    FROM running b, LATERAL ({batch_counts.totals("b.id")}) t
    WHERE NOT EXISTS (
        SELECT FROM (SELECT b.tenant, b.model, '' AS source, b.id AS batch_id) f
        WHERE {flows.PAUSED}
    )
"""

_SAMPLE = f"""
    WITH spans AS MATERIALIZED (
        SELECT f.id, first.rank AS first, {flows.tail("f.id")} - 1 AS last
        FROM ledger.flows f, LATERAL ({flows.fresh("f.id", "f.head")} LIMIT 1) first
        WHERE f.id = ANY ($1)
    ), soonest AS MATERIALIZED (
        SELECT flow, rank, claim, expires_at FROM ledger.queue WHERE expires_at > now()
        ORDER BY expires_at LIMIT {SOONEST}
    ), probed AS MATERIALIZED (
        SELECT q.* FROM spans s, generate_series(0, {PROBES}) n,
        LATERAL ({flows.fresh("s.id", f"s.first + (s.last - s.first) * n / {PROBES}")} LIMIT 1) p,
        LATERAL (SELECT flow, rank, claim, expires_at FROM ledger.queue WHERE seq = p.seq LIMIT 1) q
    )
    SELECT flow, greatest(rank - first, 0) AS ahead, {_SECONDS_LEFT} AS seconds
    FROM (TABLE soonest UNION TABLE probed) found JOIN spans ON spans.id = flow
    WHERE claim IS NULL AND expires_at IS NOT NULL
"""


async def open_batches(database: Database) -> list[OpenBatch]:
    """Return running batches: not paused ones, nor validating ones, whose model is unknown."""
    return [OpenBatch(**row) for row in await database.fetch(_BATCHES)]


async def sample(database: Database, among: Sequence[int]) -> list[Expiry]:
    """Return a sample of the expiring queued requests of these flows."""
    return [Expiry(**row) for row in await database.fetch(_SAMPLE, among)] if among else []
