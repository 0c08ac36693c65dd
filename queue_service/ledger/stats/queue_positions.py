"""Count the requests ahead of a request in its flow, and the lengths of the other flows.

The front of a flow is counted exactly. Beyond it, the difference in rank is the count, unless the
counters show that requests have left from the middle. Only then is the flow sampled to locate the
gaps.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from queue_service.ledger.db.database import Database, columns
from queue_service.ledger.queue import flows
from queue_service.ledger.stats.queue_stats import NAME
from queue_service.protocol import ids

EXACT = 1000
"""Up to this many requests ahead are counted exactly."""
_SHORT = 64
"""A flow that was not asked about is counted only this far."""
_WINDOWS, _WINDOW_RANKS = 64, 4

_COUNTS = """LATERAL (
    SELECT coalesce(sum(admitted), 0)::bigint AS tail,
           coalesce(sum(unfinished), 0)::bigint AS unfinished
    FROM ledger.counters WHERE flow = f.id
) c"""

# Each flow's front is read once, however many of its requests are asked about.
_POSITIONS = f"""
    WITH asked AS MATERIALIZED (
        SELECT r.id, q.flow, q.rank, q.is_fresh,
               greatest(extract(epoch FROM q.retry_at - now()), 0)::float8 AS delay,
               CASE WHEN q.seq IS NOT NULL THEN q.claim IS NOT NULL ELSE (
                   SELECT started_at IS NOT NULL FROM ledger.results WHERE seq = r.seq
               ) END AS has_started
        FROM ledger.requests r LEFT JOIN ledger.queue q USING (seq) WHERE r.id = ANY ($1)
    ), fronts AS MATERIALIZED (
        SELECT a.flow, f.model, {flows.PAUSED} AS is_paused, c.*,
               ARRAY(SELECT rank FROM ({flows.returned("f.id")} LIMIT {EXACT}) r) AS returned,
               ARRAY(
                   SELECT rank FROM ({flows.fresh("f.id", "f.head")}) r
                   WHERE rank < a.last ORDER BY rank LIMIT {EXACT}
               ) AS fresh
        FROM (SELECT flow, max(rank) AS last FROM asked GROUP BY flow) a
        JOIN ledger.flows f ON f.id = a.flow, {_COUNTS}
    )
    SELECT a.*, model, is_paused, tail, unfinished,
           width_bucket(rank - 1, returned) AS returned_ahead,
           width_bucket(rank - 1, fresh) AS fresh_ahead,
           CASE WHEN is_fresh THEN fresh[{EXACT}] ELSE returned[{EXACT}] END AS last_counted
    FROM asked a LEFT JOIN fronts USING (flow)
"""

# A window is limited by rank, so that it never scans a long run of dead rows.
_SAMPLE = f"""
    SELECT coalesce((
        SELECT (s.stop - s.start) * sum(found) / sum(until - since) FROM (
            SELECT since, least(since + {_WINDOW_RANKS}, s.stop) AS until
            FROM generate_series(
                s.start, s.stop - 1, greatest((s.stop - s.start) / {_WINDOWS}, {_WINDOW_RANKS})
            ) since
        ) w, LATERAL (
            SELECT count(*) AS found FROM ({flows.fresh("s.flow", "since")}) r WHERE rank < until
        ) c
    ), 0)::float8 AS count
    FROM unnest($1::bigint[], $2::bigint[], $3::bigint[])
         WITH ORDINALITY AS s (flow, start, stop, place)
    ORDER BY place
"""

_LENGTHS = f"""
    SELECT f.id, {NAME} AS name, f.tenant, f.priority, {flows.WEIGHT} AS weight,
           {flows.PAUSED} AS is_paused, c.unfinished, returned.count AS returned,
           fresh.count AS fresh, coalesce(c.tail - fresh.first, 0) AS span,
           coalesce(returned.oldest, fresh.oldest, 0) AS oldest,
           {flows.due("returned.expires_at", "fresh.expires_at")} AS due
    FROM ledger.flows f, {_COUNTS}, LATERAL (
        SELECT count(*), min(seq) AS oldest, min(expires_at) AS expires_at
        FROM ({flows.returned("f.id")} LIMIT {EXACT}) r
    ) returned, LATERAL (
        SELECT count(*), min(seq) AS oldest, min(rank) AS first, min(expires_at) AS expires_at
        FROM ({flows.fresh("f.id", "f.head")} LIMIT {_SHORT}) r
    ) fresh
    WHERE f.model = $1
"""


@dataclass(frozen=True, slots=True, kw_only=True)
class FlowPosition:
    """A queued request's rank in its flow, and the counts of requests ahead of it."""

    id: str
    has_started: bool
    flow: int
    model: str
    is_paused: bool
    delay: float
    """The seconds until its retry is due."""
    rank: int
    is_fresh: bool
    returned_ahead: int
    fresh_ahead: int
    last_counted: int | None
    """The rank at which counting stopped."""
    tail: int
    unfinished: int

    @property
    def uncounted_ranks(self) -> int:
        return 0 if self.last_counted is None else max(self.rank - self.last_counted - 1, 0)


@dataclass(frozen=True, slots=True, kw_only=True)
class FlowLength:
    """A flow's scheduling attributes, and the counts from which its backlog is estimated."""

    id: int
    name: str
    tenant: str
    priority: int
    weight: float
    is_paused: bool
    oldest: int
    due: float | None
    unfinished: int
    returned: int
    fresh: int
    span: int
    """The ranks from its first fresh request to its end."""

    def backlog(self, running: int) -> int:
        """Return how many requests are ready. `running` may be stale, so it is the last resort."""
        if self.returned < EXACT:
            if self.fresh < _SHORT:
                return self.returned + self.fresh
            if self.unfinished >= self.returned + self.span:
                return self.returned + self.span
        return max(self.unfinished - running, self.returned + self.fresh)


async def read(
    database: Database, request_ids: Collection[str]
) -> tuple[list[FlowPosition], set[str]]:
    """Return the positions of the queued requests, and the ids of those that have started."""
    rows = await database.fetch(_POSITIONS, [ids.to_uuid(i) for i in request_ids])
    queued = [_to_position(row) for row in rows if row["model"] and not row["has_started"]]
    return queued, {ids.from_hex(row["id"].hex) for row in rows if row["has_started"]}


def _to_position(row: Any) -> FlowPosition:
    fields: dict[str, Any] = {**row, "id": ids.from_hex(row["id"].hex)}
    return FlowPosition(**fields)


async def lengths(database: Database, model: str) -> list[FlowLength]:
    return [FlowLength(**row) for row in await database.fetch(_LENGTHS, model)]


async def count_ahead(
    database: Database, positions: Sequence[FlowPosition], running: Mapping[int, int]
) -> dict[str, int]:
    """Count the requests ahead of each one in its flow. `running` is approximate, per flow."""
    ahead = {s.id: _without_gaps(s, running.get(s.flow, 0)) for s in positions}
    gapped: dict[int, list[FlowPosition]] = defaultdict(list)
    for s in sorted(positions, key=lambda s: s.rank):
        if s.is_fresh and s.uncounted_ranks and s.unfinished < ahead[s.id] + s.tail - s.rank:
            gapped[s.flow].append(s)
    if gapped:
        stretches = [(flow, *ends) for flow, its in gapped.items() for ends in _stretches(its)]
        counts = (row["count"] for row in await database.fetch(_SAMPLE, *columns(stretches)))
        for flow, its in gapped.items():
            ahead |= _with_gaps(its, [next(counts) for _ in range(3)], running.get(flow, 0))
    return ahead


def _without_gaps(s: FlowPosition, running: int) -> int:
    others = s.unfinished - running - 1
    if not s.is_fresh:
        return s.returned_ahead + min(s.uncounted_ranks, max(others - EXACT, 0))
    counted = s.returned_ahead + s.fresh_ahead + s.uncounted_ranks
    return counted if s.returned_ahead < EXACT else max(counted, others - (s.tail - s.rank - 1))


def _stretches(asked: list[FlowPosition]) -> list[tuple[int, int]]:
    """Return three uncounted rank ranges: before, between and after the given requests."""
    first, last = asked[0].rank, asked[-1].rank
    return [(first - asked[0].uncounted_ranks, first), (first, last), (last, asked[0].tail)]


def _with_gaps(asked: list[FlowPosition], sampled: list[float], running: int) -> dict[str, int]:
    first = asked[0]
    counted = first.returned_ahead + first.fresh_ahead
    widths = [stop - start for start, stop in _stretches(asked)]
    # The counters give the total. What the samples missed is most likely in the widest range.
    missed = (first.unfinished - running - counted - sum(sampled)) / sum(w * w for w in widths)
    before, among, _ = (
        min(max(count + missed * width * width, 0), width)
        for count, width in zip(sampled, widths, strict=True)
    )
    unasked = max(among - (len(asked) - 1), 0) / max(widths[1], 1)
    return {
        s.id: counted + round(before + unasked * (s.rank - first.rank)) + index
        for index, s in enumerate(asked)
    }
