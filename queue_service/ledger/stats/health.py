"""Service-wide health: the leader, long transactions, the outbox and recent latency."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from queue_service.ledger.db.database import Database
from queue_service.ledger.fleet.fleet import HAS_LEADER, MAX_COUNTED

PERCENTILES = (50, 95, 99)
RECENT_SECONDS, RECENT_REQUESTS = 300, 5000
LONG_TRANSACTION_SECONDS = 300
"""`/v1/fleet` and `doctor` report a transaction that is older than this."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ServiceHealth:
    """Whether the fleet has a leader, and how many batches are open."""

    has_leader: bool
    open_batches: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Transaction:
    """An open Postgres transaction and its age. `pid` is None if there is none."""

    pid: int | None = None
    seconds: float = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class OutboxBacklog:
    """The number of pending deliveries of one kind, and the age of the oldest."""

    kind: Literal["webhook", "topic"]
    owed: int
    oldest_seconds: float | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Timing:
    """A model's recent wait and run times in seconds, at each of `PERCENTILES`."""

    model: str
    waits: list[float]
    runs: list[float]


_HEALTH = f"""
    SELECT {HAS_LEADER} AS has_leader,
           (SELECT count(*) FROM ledger.batches WHERE ended_at IS NULL) AS open_batches
"""

_OLDEST_TRANSACTION = """
    SELECT pid, greatest(extract(epoch FROM now() - xact_start), 0)::float8 AS seconds
    FROM pg_stat_activity
    WHERE datname = current_database() AND backend_type = 'client backend'
      AND pid <> pg_backend_pid() AND xact_start IS NOT NULL
      AND (backend_xmin IS NOT NULL OR backend_xid IS NOT NULL)
    ORDER BY xact_start LIMIT 1
"""

_OUTBOX_BACKLOG = f"""
    WITH postponed AS MATERIALIZED (
        SELECT kind, created_at FROM ledger.outbox WHERE retry_at IS NOT NULL
        ORDER BY retry_at LIMIT {MAX_COUNTED}
    )
    SELECT k.shown AS kind, least(count(created_at), {MAX_COUNTED}) AS owed,
           extract(epoch FROM clock_timestamp() - min(created_at))::float8 AS oldest_seconds
    FROM (VALUES ('webhook', 'webhook'), ('alert', 'webhook'), ('topic', 'topic')) k (kind, shown)
    LEFT JOIN LATERAL (
        (SELECT created_at FROM ledger.outbox WHERE kind = k.kind AND retry_at IS NULL
         ORDER BY destination, id LIMIT {MAX_COUNTED})
        UNION ALL SELECT created_at FROM postponed WHERE kind = k.kind
    ) rows ON true
    GROUP BY k.shown ORDER BY k.shown DESC
"""


def _percentiles(interval: str) -> str:
    fractions = [percentile / 100 for percentile in PERCENTILES]
    seconds = f"greatest(extract(epoch FROM {interval}), 0)::float8"
    return f"percentile_disc(ARRAY{fractions}::float8[]) WITHIN GROUP (ORDER BY {seconds})"


_TIMINGS = f"""
    SELECT coalesce(base, model) AS model, {_percentiles("started_at - created_at")} AS waits,
           {_percentiles("finished_at - started_at")} AS runs
    FROM (
        SELECT seq, status, started_at, finished_at FROM ledger.results
        WHERE finished_at > now() - interval '{RECENT_SECONDS} seconds'
        ORDER BY finished_at DESC LIMIT {RECENT_REQUESTS}
    ) x, LATERAL (SELECT model, created_at FROM ledger.requests WHERE seq = x.seq LIMIT 1) r
    LEFT JOIN unnest($1::text[], $2::text[]) AS adapters (model, base) USING (model)
    WHERE started_at IS NOT NULL AND status IN ('succeeded', 'failed')
    GROUP BY 1
"""


async def clock(database: Database) -> datetime:
    [row] = await database.fetch("SELECT now()")
    now: datetime = row["now"]
    return now


async def read(database: Database) -> ServiceHealth:
    [row] = await database.fetch(_HEALTH)
    return ServiceHealth(**row)


async def oldest_transaction(database: Database) -> Transaction:
    """Return the oldest visible transaction that blocks vacuum. This needs no ledger table."""
    rows = await database.fetch(_OLDEST_TRANSACTION)
    return Transaction(**rows[0]) if rows else Transaction()


async def outbox_backlogs(database: Database) -> list[OutboxBacklog]:
    """Return the pending deliveries of each kind. A budget's alerts count as webhooks."""
    return [OutboxBacklog(**row) for row in await database.fetch(_OUTBOX_BACKLOG)]


async def timings(database: Database, base_models: Mapping[str, str] | None = None) -> list[Timing]:
    """Return the recent wait and run times by model. An adapter's count for its base model."""
    bases = base_models or {}
    return [Timing(**row) for row in await database.fetch(_TIMINGS, [*bases], [*bases.values()])]
