"""Watches: the API records which requests clients stream, and reads their new output.

Replicas read the watches, and checkpoint those requests more often.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from queue_service.ledger.db.database import Database, columns, fits
from queue_service.ledger.db.notifier import READY, WATCHED
from queue_service.protocol import ids

ABSENT, ENDED = -2, -1
"""The stages of a missing and an ended request. `stage_of` returns that of an unfinished one."""


class OutputCursor(NamedTuple):
    """How far a stream has read a request's output."""

    tenant: str
    request_id: str
    stage: int
    part: int
    """The number of the last part that it has, or 0."""


@dataclass(frozen=True, slots=True)
class OutputUpdate:
    """A request's current stage, and its output since a cursor."""

    seq: int | None
    stage: int
    part: int | None
    """The number of the last part, if any are new."""
    text: str | None
    """The new parts, joined. Also None once a call passes `GROUP_BYTES`: read it again."""
    is_whole: bool
    """Whether `text` is the output from its start, and replaces what the reader has."""


# Sorted, so that two API processes can't deadlock.
_RENEW = f"""
    WITH kept AS (
        INSERT INTO ledger.watches (seq, until)
        SELECT seq, now() + $2 * interval '1 second' FROM unnest($1::bigint[]) AS seq ORDER BY seq
        ON CONFLICT (seq) DO UPDATE SET until = excluded.until
    )
    SELECT pg_notify('{READY}', '{WATCHED} ' || model) FROM ledger.queue
    WHERE $3 AND seq = ANY ($1) GROUP BY model
"""

_AMONG = """
    SELECT ARRAY(SELECT seq FROM ledger.watches WHERE seq = ANY ($1) AND until > now()) AS seqs,
           EXISTS (SELECT FROM ledger.watches WHERE until > now()) AS is_anyone
"""

_DELETE_EXPIRED = """
    DELETE FROM ledger.watches WHERE seq = ANY (ARRAY(
        SELECT seq FROM ledger.watches WHERE until <= now() FOR UPDATE SKIP LOCKED
    ))
"""

# Parts are only discarded from some point to the end, and numbers are never reused. So if the
# reader's last part still exists, all its earlier parts do. LIMIT forces index lookups.
_UPDATES = f"""
    WITH found AS MATERIALIZED (
        SELECT g.place, g.stage AS was, r.seq, q.seq AS unfinished,
               CASE WHEN r.seq IS NULL THEN {ABSENT} WHEN q.seq IS NULL THEN {ENDED}
                    ELSE 2 * q.attempts + (q.claim IS NOT NULL)::int END AS stage,
               CASE WHEN g.part = 0 THEN 0 ELSE coalesce((
                   SELECT part FROM ledger.checkpoints WHERE seq = q.seq AND part = g.part
               ), 0) END AS after
        FROM unnest($1::text[], $2::uuid[], $3::int[], $4::int[])
             WITH ORDINALITY AS g (tenant, id, stage, part, place)
        LEFT JOIN LATERAL (
            SELECT seq FROM ledger.requests WHERE id = g.id AND (tenant = g.tenant) IS TRUE LIMIT 1
        ) r ON true
        LEFT JOIN LATERAL (
            SELECT seq, attempts, claim FROM ledger.queue WHERE seq = r.seq LIMIT 1
        ) q ON true
    )
    SELECT place, seq, stage, part, after = 0 AS is_whole,
           CASE WHEN {fits("text", "place")} THEN text END AS text
    FROM found, LATERAL (
        SELECT max(part) AS part, string_agg(text, '' ORDER BY part) AS text
        FROM ledger.checkpoints WHERE seq = unfinished AND part > after
    ) new
    WHERE stage <> was OR part IS NOT NULL
"""


def stage_of(*, attempts: int, is_running: bool) -> int:
    return 2 * attempts + is_running


async def renew(
    database: Database, seqs: Collection[int], seconds: float, *, are_new: bool
) -> None:
    """Mark requests as watched for `seconds`. Replicas are notified of new watches."""
    if seqs:
        await database.fetch(_RENEW, list(set(seqs)), seconds, are_new)


async def among(database: Database, seqs: Collection[int]) -> tuple[set[int], bool]:
    """Return which of these requests are watched, and whether any request at all is."""
    [row] = await database.fetch(_AMONG, list(seqs))
    return set(row["seqs"]), row["is_anyone"]


async def delete_expired(database: Database) -> None:
    await database.fetch(_DELETE_EXPIRED)


async def read_updates(database: Database, seen: Sequence[OutputCursor]) -> dict[int, OutputUpdate]:
    """Return what has changed, keyed by index in `seen`. Unchanged requests are left out."""
    asked = ((s.tenant, ids.to_uuid(s.request_id), s.stage, s.part) for s in seen)
    return {
        row["place"] - 1: OutputUpdate(
            row["seq"], row["stage"], row["part"], _decode(row["text"]), row["is_whole"]
        )
        for row in await database.fetch(_UPDATES, *columns(asked))
    }


def _decode(text: bytes | None) -> str | None:
    return None if text is None else text.decode(errors="surrogatepass")
