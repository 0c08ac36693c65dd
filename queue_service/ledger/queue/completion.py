"""End a request: it succeeds, fails, is cancelled or expires.

Every case runs the one statement that `_transition` builds, which atomically:

1. deletes the queue row, which for a replica's result must still carry its claim token;
2. stores the result;
3. adds outbox entries for the results topic and the webhook;
4. updates the flow's counters, the batch's counts and the tenant's usage;
5. notifies delivery and waiting clients.

A request comes here from its replica, through `consumers/replica/completer.py`. Next,
`consumers/delivery/webhooks.py` sends its outbox entries.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from queue_service.ledger.db.connections import DEADLINE_SECONDS
from queue_service.ledger.db.database import Database, Fetcher, columns, request_lock, to_storable
from queue_service.ledger.db.notifier import ENDED, READY, notify_requests
from queue_service.ledger.db.planning import index_lookup
from queue_service.ledger.queue import stopped_claims
from queue_service.ledger.queue.batch_counts import count_lines
from queue_service.ledger.queue.claims import Claim
from queue_service.ledger.queue.counters import count_ended
from queue_service.ledger.queue.outbox import DESTINATION
from queue_service.ledger.queue.usage import METERED, meter
from queue_service.protocol.envelope import RefusedError
from queue_service.protocol.usage import NO_USAGE, Usage

EXPIRY_GROUP = 1000
_SLOWEST_BYTES_PER_SECOND = 2 << 20
"""Postgres compresses an answer as it stores it, so a large one needs a later deadline."""

BATCH_STOPS = {
    "cancelled": RefusedError("batch_cancelled", "The batch was cancelled before this line ended."),
    "expired": RefusedError("batch_expired", "The completion window ended before this line did."),
}
"""The error for lines that a batch stops early, by their end state."""

NOTIFY_REPLICA = f"CASE WHEN replica IS NOT NULL THEN pg_notify('{READY}', replica::text) END"
"""SQL for the RETURNING list of a deleted queue row. It tells the row's replica to stop."""


@dataclass(slots=True)
class Completion:
    """The outcome of a claim: a response or an error."""

    claim: Claim
    revision: str | None = None
    response: bytes | None = None
    error_code: str | None = None
    error_message: str | None = None
    tokens: int = 0
    usage: Usage = NO_USAGE


async def finish(database: Database, completions: Sequence[Completion]) -> int:
    """Store the completions that pass the fence, and return how many did."""
    if not completions:
        return 0
    arguments = columns(map(_row, completions))
    size = sum(len(e.response or b"") for e in completions)
    if size < _SLOWEST_BYTES_PER_SECOND:
        rows = await database.fetch(_FINISH, *arguments, keep_plan=True)
    else:
        seconds = DEADLINE_SECONDS + size // _SLOWEST_BYTES_PER_SECOND
        lock = request_lock(completions[0].claim.seq)
        async with database.transaction(lock, seconds=seconds) as connection:
            rows = await connection.fetch(_FINISH, *arguments)
    if (count := _count(rows)) < len(completions):  # Some may have been cancelled a moment ago.
        await stopped_claims.report(database, {e.claim.token: e.usage for e in completions})
    return count


async def expire(database: Database) -> int:
    """Expire a group of overdue requests, running or not, and return how many."""
    count = _count(await database.fetch(_EXPIRE))
    if count == EXPIRY_GROUP:
        # A whole backlog may be overdue, and requests that hold a slot must not wait behind it.
        count += _count(await database.fetch(_EXPIRE_RUNNING))
    return count


async def cancel(through: Fetcher, seqs: Collection[int]) -> int:
    """Cancel those that are unfinished, and return how many."""
    return _count(await through.fetch(_CANCEL, list(seqs))) if seqs else 0


async def cancel_unless_locked(database: Database, seqs: Collection[int]) -> int:
    """Like `cancel`, but skip locked rows, because waiting for several could deadlock."""
    return _count(await database.fetch(_CANCEL_UNLESS_LOCKED, list(seqs)))


async def stop_lines(database: Database, seqs: Collection[int], status: str) -> int:
    """End a stopped batch's lines with its status, skipping locked rows."""
    return _count(await database.fetch(_STOP[status], list(seqs))) if seqs else 0


async def fail_on_arrival(connection: Any, refusals: Mapping[int, RefusedError]) -> None:
    """End requests that the open transaction has admitted but not queued."""
    if refusals:
        rows = ((seq, error.code, to_storable(str(error))) for seq, error in refusals.items())
        await connection.execute(_FAIL_ON_ARRIVAL, *columns(rows))


def _transition(outcome: str, *, stops_claims: bool = False) -> str:
    """Build the statement that ends requests. `outcome` is SQL that returns their outcomes."""
    noted = f", noted AS ({stopped_claims.note('ended')})" if stops_claims else ""
    return f"""
        WITH ending (seq, flow, tokens, started_at, attempts, status, revision, response, code,
                     message, usage) AS ({outcome}),
        ended AS MATERIALIZED (
            SELECT e.*, r.* FROM ending e, LATERAL (
                SELECT id, webhook, results_topic, {METERED} FROM ledger.requests
                WHERE seq = e.seq LIMIT 1
            ) r
        ), stored AS (
            INSERT INTO ledger.results (seq, started_at, attempts, status, revision, response,
                                        error_code, error_message, finished_at, tenant)
            SELECT seq, started_at, attempts, status, revision, response, code, message,
                   clock_timestamp(), tenant
            FROM ended
        ), enqueued AS (
            INSERT INTO ledger.outbox (seq, kind, destination)
            SELECT seq, 'topic', coalesce(results_topic, '') FROM ended
            UNION ALL
            SELECT seq, 'webhook', {DESTINATION} FROM ended WHERE webhook IS NOT NULL
        ), counted AS ({count_ended("ending")} RETURNING flow),
        tallied AS ({count_lines("ended", after="counted")} RETURNING batch_id),
        metered AS ({meter("ended", after="tallied")}){noted}
        {notify_requests(ENDED, "ended")}
    """


_FINISH = _transition(f"""
    DELETE FROM ledger.queue q
    USING unnest($1::bigint[], $2::bigint[], $3::text[], $4::bytea[], $5::text[], $6::text[],
                 $7::bigint[], $8::int[], $9::int[], $10::int[], $11::int[])
          AS g (seq, token, revision, response, code, message, tokens, u1, u2, u3, u4)
    WHERE {index_lookup("q.seq", "g.seq")} AND q.claim = g.token
    RETURNING q.seq, q.flow, g.tokens, q.started_at, q.attempts,
              CASE WHEN g.code IS NULL THEN 'succeeded' ELSE 'failed' END,
              g.revision, g.response, g.code, g.message, ARRAY[u1, u2, u3, u4]
""")


def _early_end(seqs: str, status: str, message: str, code: str | None = None) -> str:
    """SQL that ends requests, running or not. The error code defaults to the status."""
    outcome = f"""
        DELETE FROM ledger.queue WHERE seq = ANY ({seqs})
        RETURNING seq, flow, NULL::bigint, started_at, attempts, '{status}'::text, NULL::text,
                  NULL::bytea, '{code or status}'::text, '{message}'::text,
                  {stopped_claims.SAVED_USAGE}, claim, {NOTIFY_REPLICA}
    """
    return _transition(outcome, stops_claims=True)


def _unless_locked(which: str) -> str:
    return f"ARRAY(SELECT seq FROM ledger.queue WHERE {which} FOR UPDATE SKIP LOCKED)"


def _expiry(due: str) -> str:
    seqs = _unless_locked(f"{due} LIMIT {EXPIRY_GROUP}")
    return _early_end(seqs, "expired", "The request did not end within its expires_in.")


def _cancellation(seqs: str) -> str:
    return _early_end(seqs, "cancelled", "The request was cancelled.")


_EXPIRE = _expiry("expires_at <= now() ORDER BY expires_at")


# IS TRUE keeps the planner on the index of running requests.
_EXPIRE_RUNNING = _expiry("replica IS NOT NULL AND (expires_at <= now()) IS TRUE")

_CANCEL = _cancellation("$1::bigint[]")

_CANCEL_UNLESS_LOCKED = _cancellation(_unless_locked("seq = ANY ($1)"))

_STOP = {
    status: _early_end(_unless_locked("seq = ANY ($1)"), status, str(stop), stop.code)
    for status, stop in BATCH_STOPS.items()
}


_STATUS_OF_CODE = " ".join(f"WHEN '{stop.code}' THEN '{s}'" for s, stop in BATCH_STOPS.items())

_FAIL_ON_ARRIVAL = _transition(f"""
    SELECT seq, NULL::bigint, NULL::bigint, NULL::timestamptz, 0,
           CASE code {_STATUS_OF_CODE} ELSE 'failed' END, NULL::text,
           NULL::bytea, code, message, NULL::int[]
    FROM unnest($1::bigint[], $2::text[], $3::text[]) AS g (seq, code, message)
""")


def _row(e: Completion) -> tuple[Any, ...]:
    error = (to_storable(e.error_code), to_storable(e.error_message))
    return (e.claim.seq, e.claim.token, e.revision, e.response, *error, e.tokens, *e.usage)


def _count(rows: list[Any]) -> int:
    return sum(row["count"] for row in rows)
