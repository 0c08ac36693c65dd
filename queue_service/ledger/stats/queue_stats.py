"""The rate estimator's stats for each model's queue, stored for every API process to read."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from pydantic import BaseModel, Field, ValidationError

from queue_service.ledger.db.database import Database, columns
from queue_service.ledger.fleet.fleet import RUNNING_BY_FLOW
from queue_service.ledger.queue import flows
from queue_service.scheduling.lanes import FIRST_ARRAY_LANE

FRESH_SECONDS = 30
"""In older stats the replica speed is still used, but arrivals and running counts are not."""

NAME = "ROW(f.tenant, f.priority, f.source, f.batch_id, f.lane, f.by_prefix, f.adapter)::text"
"""SQL for the flow `f`'s name. Unlike its id, the name survives the flow being closed."""


class Mean(BaseModel):
    """A decaying average, kept as a ratio of two sums."""

    total: float = 0
    count: float = 0

    @property
    def value(self) -> float | None:
        return self.total / self.count if self.total > 0 and self.count > 0 else None

    def add(self, total: float, count: float, kept: float) -> None:
        self.total, self.count = self.total * kept + total, self.count * kept + count


class FlowStats(BaseModel):
    """One flow's measured request size and arrival rate."""

    tenant: str
    priority: int
    weight: float = 1
    size: Mean = Field(default_factory=Mean)
    """Tokens per request."""
    arrivals: float = 0
    """The steady arrival rate, in requests per second."""
    running: int = 0


class QueueStats(BaseModel):
    """One model's measured replica speed, request size and flows."""

    speed: Mean = Field(default_factory=Mean)
    """One replica's tokens per second, measured while there was a backlog."""
    has_speed: bool = False
    """Whether enough requests have ended for `speed` to be reliable."""
    size: Mean = Field(default_factory=Mean)
    flows: dict[str, FlowStats] = Field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class FlowCounts:
    """A flow's counters and current state."""

    id: int
    name: str
    model: str
    tenant: str
    priority: int
    weight: float = 1
    batch_id: str = ""
    adapter: str = ""
    in_array: bool = False
    is_paused: bool = False
    has_ready: bool
    admitted: int
    unfinished: int
    served: int
    tokens: int
    running: int
    replicas: int
    """The number of ready replicas of its model."""

    @property
    def queued(self) -> int:
        return max(self.unfinished - self.running, 0)


def ready_replicas(model: str) -> str:
    """SQL for how many of a model's replicas are taking work."""
    return f"""(
        SELECT count(*) FROM ledger.replicas
        WHERE model = {model} AND state = 'ready' AND lease_until >= now()
    )"""


_FLOW_COUNTS = f"""
    WITH held AS MATERIALIZED ({RUNNING_BY_FLOW}), fleet AS MATERIALIZED (
        SELECT model, {ready_replicas("m.model")} AS replicas
        FROM (SELECT DISTINCT model FROM ledger.flows) m
    )
    SELECT id, {NAME} AS name, model, f.tenant, f.priority, {flows.WEIGHT} AS weight,
           f.batch_id, f.adapter, (f.lane >= {FIRST_ARRAY_LANE}) IS TRUE AS in_array,
           {flows.PAUSED} AS is_paused,
           coalesce((SELECT seq FROM ({flows.returned("f.id")} LIMIT 1) r),
                    (SELECT seq FROM ({flows.fresh("f.id", "f.head")} LIMIT 1) r)
           ) IS NOT NULL AS has_ready,
           c.*, coalesce(held.count, 0) AS running, fleet.replicas
    FROM ledger.flows f JOIN fleet USING (model) LEFT JOIN held USING (id), LATERAL (
        SELECT sum(admitted)::bigint AS admitted, sum(unfinished)::bigint AS unfinished,
               sum(served)::bigint AS served, sum(tokens)::bigint AS tokens
        FROM ledger.counters WHERE flow = f.id
    ) c
    WHERE c.admitted IS NOT NULL
"""

_PUBLISH = """
    INSERT INTO ledger.outlooks (model, measured_at, figures)
    SELECT model, now(), figures FROM unnest($1::text[], $2::bytea[]) AS g (model, figures)
    ORDER BY model
    ON CONFLICT (model) DO UPDATE SET measured_at = now(), figures = excluded.figures
"""

_READ = f"""
    SELECT {ready_replicas("$1")} AS replicas, figures,
           measured_at > now() - interval '{FRESH_SECONDS} seconds' AS is_fresh
    FROM (SELECT) one LEFT JOIN ledger.outlooks ON model = $1
"""

_READ_MANY = f"""
    SELECT model, figures, measured_at > now() - interval '{FRESH_SECONDS} seconds' AS is_fresh
    FROM unnest($1::text[]) model LEFT JOIN ledger.outlooks USING (model)
"""


async def read_flow_counts(database: Database) -> list[FlowCounts]:
    return [FlowCounts(**row) for row in await database.fetch(_FLOW_COUNTS)]


def with_removed_adapters_paused(
    flow_counts: Iterable[FlowCounts], base_models: Mapping[str, str]
) -> list[FlowCounts]:
    """No replica claims for an adapter that its model no longer has, so that is no backlog."""
    return [
        replace(counts, is_paused=True)
        if counts.adapter and base_models.get(counts.adapter) != counts.model
        else counts
        for counts in flow_counts
    ]


async def publish(database: Database, figures: Mapping[str, bytes]) -> None:
    """Store each model's stats, given as JSON."""
    if figures:
        await database.fetch(_PUBLISH, *columns(figures.items()))


async def read(database: Database, model: str) -> tuple[QueueStats, int]:
    """Return the model's stats, which may be empty, and its number of ready replicas."""
    [row] = await database.fetch(_READ, model)
    return _parse_stats(row["figures"], is_fresh=row["is_fresh"]), row["replicas"]


async def read_many(database: Database, models: Collection[str]) -> dict[str, QueueStats]:
    rows = await database.fetch(_READ_MANY, list(models)) if models else []
    return {model: _parse_stats(figures, is_fresh=is_fresh) for model, figures, is_fresh in rows}


def _parse_stats(figures: bytes | None, *, is_fresh: bool) -> QueueStats:
    try:
        stats = QueueStats.model_validate_json(figures or b"{}")
    except ValidationError:
        # Another release wrote it.
        stats = QueueStats()
    if not is_fresh:
        for flow in stats.flows.values():
            flow.arrivals, flow.running = 0, 0
    return stats
