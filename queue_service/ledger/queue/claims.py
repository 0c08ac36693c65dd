"""Who runs which request: leases, claims, and the fence.

A replica holds one lease, renewed by its heartbeat, and any number of claims under it. When the
lease runs out, its claims are taken away and the requests go back to the queue at their old rank.

That decision can be wrong: the replica may be slow or cut off, not dead, and may go on generating.
So time decides only who *should* run a request, never whose result counts. The fence does that.
Each claim gets a token that is never given twice, and every write about a running request names its
token in the WHERE clause. Once the claim has been taken away, the row has another token or none,
and the late write matches nothing. Ending a request deletes its queue row in the statement that
stores its result, so of any two writers only one finds the row. Generation may happen twice; a
result can't.

A reply can also be lost, so that the ledger has given a claim which the replica never saw. No lease
would run out for that one. So each heartbeat reads the tokens that the ledger has for the replica.
The replica hands back those that it doesn't hold, and drops those that the ledger no longer has.

Statements that take claims away skip locked rows and never wait. They run again soon, and so can't
deadlock with a replica that is storing results.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from queue_service.ledger.db.database import GROUP_BYTES, Database, columns, fits
from queue_service.ledger.db.notifier import notify_ready
from queue_service.ledger.db.planning import index_lookup
from queue_service.ledger.queue import checkpoints, flows
from queue_service.ledger.queue.leases import LeaseHolder
from queue_service.protocol import ids
from queue_service.protocol.footprints import SMALL_BYTES
from queue_service.protocol.usage import NO_USAGE, Usage
from queue_service.scheduling.flow import Share
from queue_service.telemetry.tracing import RequestTrace

NEW_TOKEN = "(extract(epoch FROM now())::bigint << 28) + nextval('ledger.claim_tokens') % (1 << 28)"
"""Includes the time, because a sequence goes back when a lagging standby takes over."""

STARTED = "qs_started"
"""The channel that tells replicas of each other's long prompts. `read_started` parses it."""


# It is never changed, but freezing would triple the cost of creating one.
@dataclass(unsafe_hash=True, slots=True, kw_only=True)
class Claim:
    """A request that a replica holds, with the token that fences its writes."""

    seq: int
    flow: int
    token: int
    request_id: str
    tenant: str
    priority: int = 0
    url: str
    body: bytes
    adapter: str = ""
    faults: int
    """How many of its attempts ended in a transient error."""
    losses: int = 0
    """How many replicas in a row were lost with it, or gave it up, since its last checkpoint."""
    strikes: int = 0
    """How often it failed while running alone on an `openai` server."""
    footprint: int = 0
    """The bytes that it counts for in its replica's memory budget."""
    used: Usage = NO_USAGE
    """The tokens that earlier attempts have saved."""
    path: bytes = b""
    checkpoint: checkpoints.OutputPart | None = field(default=None, compare=False)
    trace: RequestTrace | None = field(default=None, compare=False)

    @property
    def share(self) -> Share:
        return Share(self.priority, self.tenant)


class Started(NamedTuple):
    """A request with a path, which a replica has claimed."""

    model: str
    replica: str
    flow: int
    seq: int
    path: bytes


class Quota(NamedTuple):
    """How many requests to claim from a flow, whose fresh rows start at `head` or later."""

    flow: int
    head: int
    size: int
    reserved: int = 0
    """The bytes that are reserved for the first of them."""


class ClaimResult(NamedTuple):
    """The requests that one statement claimed, and what it learned about their flows."""

    claims: list[Claim]
    heads: dict[int, int]
    """The flows' new heads."""
    too_large: dict[int, int]
    """For each flow whose next request didn't fit in memory, that request's footprint."""


def _notify_started(row: str) -> str:
    fields = f"{row}.model, {row}.replica, {row}.flow, {row}.seq, encode({row}.path, 'hex')"
    notify = f"pg_notify('{STARTED}', concat_ws(' ', {fields}))"
    return f"CASE WHEN {row}.path IS NOT NULL THEN {notify} END"


def _take(first_rows: str) -> str:
    """Build the claim. `first_rows` is SQL that locks rows of the flow `a`, and adds a `turn`."""
    return f"""
    WITH next AS MATERIALIZED (
        SELECT n.seq, n.is_fresh, a.flow, a.place, a.reserved,
               row_number() OVER (PARTITION BY a.place ORDER BY n.turn) AS nth
        FROM unnest($2::bigint[], $3::bigint[], $4::int[], $5::bigint[])
             WITH ORDINALITY AS a (flow, head, size, reserved, place),
        LATERAL (
            SELECT head FROM ledger.flows f WHERE f.id = a.flow AND NOT {flows.BLOCKED} LIMIT 1
        ) f, LATERAL ({first_rows}) n
        WHERE EXISTS (SELECT FROM ledger.replicas WHERE id = $1)
    ), weighed AS MATERIALIZED (
        SELECT *, extra = 0 OR sum(extra) OVER (ORDER BY nth, place) <= $6::bigint AS has_room
        FROM next n, LATERAL (
            SELECT id, tenant, priority, url, body, trace, created_at, model AS asked_model,
                   least(coalesce(footprint, octet_length(body)), $7::bigint) AS footprint
            FROM ledger.requests WHERE seq = n.seq LIMIT 1
        ) r, LATERAL (
            SELECT CASE WHEN footprint <= {SMALL_BYTES} OR (nth = 1 AND footprint <= reserved)
                        THEN 0 ELSE footprint END AS extra
        ) needed
    ), sized AS MATERIALIZED (
        SELECT *, {fits("body", "nth, place", "$8::bigint")} AS fits FROM (
            SELECT *, bool_and(has_room) OVER (PARTITION BY place ORDER BY nth) AS is_next
            FROM weighed
        ) in_order WHERE is_next
    ), claimed AS (
        UPDATE ledger.queue q
        SET claim = {NEW_TOKEN}, replica = $1, is_fresh = false,
            attempts = attempts + 1, started_at = coalesce(started_at, clock_timestamp())
        FROM sized s WHERE {index_lookup("q.seq", "s.seq")} AND s.fits
        RETURNING s.*, q.rank, q.model, q.claim, q.faults, q.losses, q.strikes, q.attempts,
                  q.input_tokens, q.output_tokens, q.path, {_notify_started("q")} AS notified
    )
    SELECT * FROM (
        SELECT ARRAY(
            SELECT ARRAY[flow, footprint] FROM weighed WHERE NOT has_room ORDER BY nth DESC
        ) AS too_large
    ) left_out LEFT JOIN (
        SELECT * FROM claimed c, LATERAL ({checkpoints.joined("c.seq", unless="c.is_fresh")}) saved
    ) taken ON true
    ORDER BY nth, place
    """


_LOCKED = "LIMIT a.size FOR UPDATE SKIP LOCKED"
_TAKE = _take(f"""
    SELECT *, (is_fresh::int::bigint << 62) + rank AS turn FROM (
        SELECT * FROM ({flows.returned("a.flow")} {_LOCKED}) returned
        UNION ALL
        SELECT * FROM ({flows.fresh("a.flow", "greatest(a.head, f.head)")} {_LOCKED}) fresh
        LIMIT a.size
    ) in_order
""")
_TAKE_CHOSEN = _take(f"""
    SELECT q.*, turn FROM unnest($9::bigint[], $10::bigint[]) WITH ORDINALITY c (flow, seq, turn),
    LATERAL ({flows.one("c.seq")} FOR UPDATE SKIP LOCKED) q WHERE c.flow = a.flow
""")

# Replicas of one `openai` server share its slots, so they are no use to each other.
_ROOM_ELSEWHERE = f"""
    SELECT coalesce(sum(greatest(
        capacity - (SELECT count(*) FROM ledger.queue WHERE replica = r.id), 0
    )), 0)::bigint
    FROM ledger.replicas r
    WHERE model = $1 AND id <> $2 AND state = 'ready' AND lease_until >= now()
      AND (server = (SELECT server FROM ledger.replicas WHERE id = $2)) IS NOT TRUE
      AND NOT EXISTS ({flows.READY})
"""


_UNCOUNTED = "attempts = attempts - 1, started_at = CASE WHEN attempts > 1 THEN started_at END"
_LOST = "losses = least(losses + 1, 1000)"


def _requeue(where: str, mark: str) -> str:
    """SQL that puts claimed rows back at their old rank."""
    return f"""
        WITH back AS (
            UPDATE ledger.queue SET claim = NULL, replica = NULL, {mark}
            WHERE seq = ANY (ARRAY(
                SELECT seq FROM ledger.queue q WHERE {where} FOR UPDATE SKIP LOCKED
            ))
            RETURNING model, flow
        )
        SELECT count(*), {notify_ready("model", "flow")} FROM back GROUP BY model, flow
    """


_FENCED = "seq = ANY ($1::bigint[]) AND claim = ANY ($2::bigint[])"
_HAND_BACK = _requeue(_FENCED, _UNCOUNTED)
_GIVE_UP = _requeue(
    _FENCED,
    "losses = least(losses + (claim = ANY ($3::bigint[]))::int, 1000)",
)
_REQUEUE_ORPHANS = _requeue(
    "replica IS NOT NULL AND NOT EXISTS (SELECT FROM ledger.replicas WHERE id = q.replica)",
    _LOST,
)

_COUNT_RERUNS = f"UPDATE ledger.queue SET attempts = attempts + 1 WHERE {_FENCED}"

_POSTPONE = """
    UPDATE ledger.queue q
    SET claim = NULL, replica = NULL, faults = faults + 1, strikes = g.strikes,
        input_tokens = g.input, output_tokens = g.output,
        retry_at = now() + g.seconds * interval '1 second'
    FROM unnest($1::bigint[], $2::bigint[], $3::float8[], $4::int[], $5::int[], $6::int[])
         AS g (seq, token, seconds, strikes, input, output)
    WHERE q.seq = g.seq AND q.claim = g.token
"""

_RELEASE_POSTPONED = f"""
    WITH due AS (
        UPDATE ledger.queue SET retry_at = NULL
        WHERE seq = ANY (ARRAY(
            SELECT seq FROM ledger.queue WHERE retry_at <= now()
            ORDER BY retry_at LIMIT 5000 FOR UPDATE SKIP LOCKED
        ))
        RETURNING model, flow
    )
    SELECT {notify_ready("model", "flow")} FROM due GROUP BY model, flow
"""


async def take(
    database: Database,
    holder: LeaseHolder,
    quotas: Sequence[Quota],
    chosen: Sequence[tuple[int, int]] = (),
    *,
    spare: int,
    limit: int,
    max_bytes: int = GROUP_BYTES,
) -> ClaimResult:
    """Claim requests from some flows. A holder without a lease gets none.

    They are each flow's first, or else those that are `chosen`, as pairs of a flow and a `seq`.

    Apart from reserved bytes, the footprints of large requests total at most `spare`. No request
    counts as more than `limit`. The group ends with the body that takes it past `max_bytes`.
    """
    arguments = (holder.id, *columns(quotas), spare, limit, max_bytes, *columns(chosen))
    rows = await database.fetch(_TAKE_CHOSEN if chosen else _TAKE, *arguments, keep_plan=True)
    heads = {row["flow"]: row["rank"] + 1 for row in rows if row["is_fresh"] and not chosen}
    taken = [_to_claim(row) for row in rows if row["claim"] is not None]
    return ClaimResult(taken, heads, dict(rows[0]["too_large"]))


def _to_claim(row: Any) -> Claim:
    return Claim(
        seq=row["seq"],
        flow=row["flow"],
        token=row["claim"],
        request_id=ids.from_hex(row["id"].hex),
        tenant=row["tenant"],
        priority=row["priority"],
        url=row["url"],
        body=row["body"],
        adapter="" if row["asked_model"] == row["model"] else row["asked_model"],
        faults=row["faults"],
        losses=row["losses"],
        strikes=row["strikes"],
        footprint=row["footprint"],
        used=Usage(row["input_tokens"], 0, row["output_tokens"], 0),
        path=row["path"] or b"",
        checkpoint=checkpoints.read(row["part"], row["lineage"], row["text"], row["token_ids"]),
        trace=row["trace"]
        and RequestTrace(row["trace"], row["model"], row["created_at"], row["attempts"]),
    )


def read_started(payload: str) -> Started:
    model, replica, flow, seq, path = payload.split(" ")
    return Started(model, replica, int(flow), int(seq), bytes.fromhex(path))


async def room_elsewhere(database: Database, holder: LeaseHolder) -> int:
    """Return the free slots of the model's other replicas, or 0 if work is queued for them."""
    [(room,)] = await database.fetch(_ROOM_ELSEWHERE, holder.model, holder.id)
    return int(room)


async def held_tokens(database: Database, holder: LeaseHolder) -> dict[int, int]:
    """Return the holder's claims according to the ledger, as a map from token to `seq`."""
    statement = "SELECT claim, seq FROM ledger.queue WHERE replica = $1"
    return dict(await database.fetch(statement, holder.id))


async def hand_back(database: Database, seqs: Mapping[int, int]) -> None:
    """Requeue requests, given as a map from token to `seq`, without counting the attempt."""
    if seqs:
        await database.fetch(_HAND_BACK, list(seqs.values()), list(seqs))


async def count_reruns(database: Database, rerun: Collection[Claim]) -> None:
    """Count another attempt for requests that run again under the same claim."""
    if rerun:
        await database.fetch(_COUNT_RERUNS, *columns((c.seq, c.token) for c in rerun))


async def give_up(database: Database, as_lost: Mapping[Claim, bool]) -> None:
    """Requeue requests with the attempt counted. Those mapped to True also count a loss."""
    if as_lost:
        lost = [claim.token for claim, is_lost in as_lost.items() if is_lost]
        await database.fetch(_GIVE_UP, *columns((c.seq, c.token) for c in as_lost), lost)


async def postpone(database: Database, delays: Mapping[Claim, float]) -> None:
    """Count an error against each request, and delay its retry by some seconds.

    The claim's `strikes` and `used` are saved for the next claim.
    """
    if delays:
        rows = (
            (c.seq, c.token, seconds, c.strikes, c.used.input_tokens, c.used.output_tokens)
            for c, seconds in delays.items()
        )
        await database.fetch(_POSTPONE, *columns(rows))


async def release_postponed(database: Database) -> None:
    await database.fetch(_RELEASE_POSTPONED)


async def resign(database: Database, holder: LeaseHolder) -> None:
    """Hand back every claim, and end the lease."""
    await hand_back(database, await held_tokens(database, holder))
    await database.fetch("DELETE FROM ledger.replicas WHERE id = $1", holder.id)


async def requeue_orphans(database: Database) -> int:
    """Requeue requests whose replica has no lease, and return how many."""
    return sum(row["count"] for row in await database.fetch(_REQUEUE_ORPHANS))
