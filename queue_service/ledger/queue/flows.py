"""The queue is a set of flows. `scheduling.fair` chooses among them.

A flow holds the requests of one model, tenant and priority that arrived the same way: singly, in
arrays, from one source or in one batch. They are divided further by `scheduling.lanes`, by
adapter, and by whether their prompts are long enough to have a path. A request's rank is its number
in its flow, and never changes. So a cancel, a pause or a new weight rewrites no other request's
row. Requests are claimed by rank, or if they have paths, as `scheduling.prefix_order` chooses.

Claimed rows stay in the index until vacuum removes them, which any long transaction can delay. So
no scan starts at a flow's beginning. A row is *fresh* until it is first claimed. Ranks only grow,
so no fresh row can appear before the current first one, and `flows.head` marks that rank. Rows that
replicas have *returned* are few, have their own range of the index, and are claimed first.
"""

from collections.abc import Collection, Mapping

from queue_service.ledger.db.database import ADMISSION_LOCK, Database
from queue_service.scheduling.flow import Flow

HEAD_STEP = 1000
"""The least distance that a head moves. Smaller updates would pile up dead row versions."""

COVERS = """
    p.tenant IN ('', f.tenant) AND p.model IN ('', f.model)
    AND p.source IN ('', f.source) AND p.batch_id IN ('', f.batch_id)
"""
"""SQL for whether the pause `p` applies to the flow `f`."""

IS_SPENT = "spent >= amount AND resets_at > now()"
"""SQL for whether a row of `budgets` stops its tenant."""

PAUSED = f"""(
    EXISTS (SELECT FROM ledger.pauses p WHERE {COVERS})
    OR coalesce((SELECT {IS_SPENT} FROM ledger.budgets WHERE tenant = f.tenant), false)
)"""
"""SQL for whether the flow `f` is held by a pause, or by its tenant's budget."""

BLOCKED = f"""({PAUSED} OR EXISTS (
    SELECT FROM ledger.batches b
    WHERE b.id = f.batch_id AND (b.status <> 'in_progress' OR b.expires_at <= now())
))"""
"""SQL for whether the flow `f` is paused, or its batch has stopped and still has lines to end."""

WEIGHT = "coalesce((SELECT weight FROM ledger.weights WHERE tenant = f.tenant), 1)"
"""SQL for the weight of the tenant of the flow `f`."""

LISTED_MODEL = "coalesce(nullif(adapter, ''), model)"
"""SQL for the `model` of a flow's requests. For an adapter it is not the flow's own."""

_COLUMNS = "seq, flow, is_fresh, rank, expires_at, path"
_IS_READY = "claim IS NULL AND retry_at IS NULL AND (expires_at IS NULL OR expires_at > now())"


def ready(which: str) -> str:
    """SQL for the rows that can be claimed and meet a condition."""
    return f"SELECT {_COLUMNS} FROM ledger.queue WHERE {which} AND {_IS_READY}"


def returned(flow: str) -> str:
    """SQL for the rows of a flow that were claimed before and are ready again, in order."""
    return f"{ready(f'flow = {flow} AND NOT is_fresh')} ORDER BY rank"


def fresh(flow: str, head: str) -> str:
    """SQL for the rows of a flow that have never been claimed, in order."""
    return f"{ready(f'flow = {flow} AND is_fresh AND rank >= {head}')} ORDER BY rank"


def one(seq: str) -> str:
    """SQL for one row, if it is ready. IS TRUE keeps the planner on the primary key."""
    return (
        f"SELECT {_COLUMNS} FROM ledger.queue WHERE seq = {seq} AND ({_IS_READY}) IS TRUE LIMIT 1"
    )


def due(*expiries: str) -> str:
    """SQL for the seconds until the first of some times, or the end of the batch of flow `f`."""
    of_batch = "(SELECT expires_at FROM ledger.batches WHERE id = nullif(f.batch_id, ''))"
    return f"extract(epoch FROM least({', '.join(expiries)}, {of_batch}) - now())::float8"


def tail(flow: str) -> str:
    """SQL for the rank that the flow's next request will get."""
    return f"(SELECT coalesce(sum(admitted), 0)::bigint FROM ledger.counters WHERE flow = {flow})"


# A batch's lines count even if they are not admitted yet.
_BACKLOG = """
    SELECT coalesce(sum(unfinished) + greatest((
        SELECT total FROM ledger.batches WHERE id = nullif(f.batch_id, '') AND NOT is_loaded
    ) - sum(admitted), 0), 0)::bigint
    FROM ledger.counters WHERE flow = f.id
"""


def _ready_flows_sql(which: str) -> str:
    return f"""
        SELECT f.id, f.tenant, f.priority, coalesce(fresh.rank, f.head) AS head,
               coalesce(returned.seq, fresh.seq) AS oldest,
               {WEIGHT} AS weight, f.by_prefix, f.adapter, d.due,
               CASE WHEN d.due IS NULL THEN 0 ELSE ({_BACKLOG}) END AS backlog
        FROM ledger.flows f
        LEFT JOIN LATERAL ({returned("f.id")} LIMIT 1) returned ON true
        LEFT JOIN LATERAL ({fresh("f.id", "f.head")} LIMIT 1) fresh ON true,
        LATERAL (SELECT {due("returned.expires_at", "fresh.expires_at")} AS due OFFSET 0) d
        WHERE {which} AND NOT {BLOCKED} AND coalesce(returned.seq, fresh.seq) IS NOT NULL
    """


READY = _ready_flows_sql("f.model = $1")
"""SQL for the flows of the model `$1` that have work to claim."""
_READY_AMONG = _ready_flows_sql("(f.model = $1) IS TRUE AND f.id = ANY ($2)")

_MOVE_HEADS = f"""
    WITH found AS MATERIALIZED (
        SELECT id, head,
               coalesce((SELECT rank FROM ({fresh("f.id", "f.head")} LIMIT 1) r), {tail("f.id")})
               AS first
        FROM ledger.flows f
    )
    UPDATE ledger.flows f SET head = greatest(f.head, found.first) FROM found
    WHERE f.id = found.id AND found.first >= found.head + $1
"""

_EMPTY = """
    SELECT flow, sum(admitted)::bigint FROM ledger.counters GROUP BY flow HAVING sum(unfinished) = 0
"""

_CLOSE = """
    WITH still (ids) AS (
        SELECT ARRAY(
            SELECT flow FROM ledger.counters WHERE flow = ANY ($1)
            GROUP BY flow HAVING sum(unfinished) = 0
        )
    ), uncounted AS (
        DELETE FROM ledger.counters WHERE flow = ANY ((SELECT ids FROM still)::bigint[])
        RETURNING flow, admitted
    ), kept AS (
        INSERT INTO ledger.closed_flows AS c (model, admitted)
        SELECT model, sum(admitted) FROM uncounted JOIN ledger.flows ON id = flow GROUP BY model
        ON CONFLICT (model) DO UPDATE SET admitted = c.admitted + excluded.admitted
    )
    DELETE FROM ledger.flows WHERE id = ANY ((SELECT ids FROM still)::bigint[])
"""

_SET_WEIGHTS = """
    WITH dropped AS (DELETE FROM ledger.weights WHERE tenant <> ALL ($1::text[]))
    INSERT INTO ledger.weights AS w SELECT * FROM unnest($1::text[], $2::float8[]) ORDER BY 1
    ON CONFLICT (tenant) DO UPDATE SET weight = excluded.weight WHERE w.weight <> excluded.weight
"""


async def ready_flows(
    database: Database, model: str, among: Collection[int] | None = None
) -> list[Flow]:
    """Return the model's flows that have work to claim and are not paused."""
    if among is None:
        rows = await database.fetch(READY, model, keep_plan=True)
    else:
        rows = await database.fetch(_READY_AMONG, model, list(among), keep_plan=True)
    return [Flow(**row) for row in rows]


async def move_heads(database: Database, step: int = HEAD_STEP) -> None:
    await database.fetch(_MOVE_HEADS, step)


async def close_idle(database: Database, was_empty: Mapping[int, int]) -> dict[int, int]:
    """Delete the flows that have been empty since the last call, which returned `was_empty`."""
    empty = dict(await database.fetch(_EMPTY))
    if idle := [flow for flow, admitted in empty.items() if was_empty.get(flow) == admitted]:
        async with database.transaction(ADMISSION_LOCK) as connection:
            await connection.execute(_CLOSE, idle)
    return empty


async def set_weights(database: Database, weights: Mapping[str, float]) -> None:
    """Store tenant weights. Replicas read them here, so that a change reloads no model."""
    await database.fetch(_SET_WEIGHTS, list(weights), list(weights.values()))
