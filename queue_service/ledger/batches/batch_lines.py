"""A batch's requests. Each id ends in its line number, so the id index is in input order."""

from datetime import datetime
from typing import NamedTuple

from queue_service.base import memory
from queue_service.ledger.db.database import Database, fits
from queue_service.ledger.queue import completion
from queue_service.ledger.queue.counters import COUNTED
from queue_service.protocol import ids

GROUP = 1000
_NUMBERS_GROUP = 20_000
_PAGE_BYTES = 2 << 20


class EndedLine(NamedTuple):
    """A batch line's result, as its output or error file needs it."""

    line: int
    request_id: str
    custom_id: str | None
    status: str
    response: bytes | None
    error_code: str | None
    error_message: str | None
    revision: str | None
    finished_at: datetime


def id_range(batch_id: str) -> str:
    """SQL for whether `id` belongs to a line of the batch."""
    digits = f"right({batch_id}, 24)"
    return f"id BETWEEN ({digits} || '00000000')::uuid AND ({digits} || 'ffffffff')::uuid"


def _next_lines(columns: str, size: int) -> str:
    return f"""
        SELECT {columns} FROM ledger.requests WHERE id > $2 AND {id_range("$1::text")}
        ORDER BY id LIMIT {size}
    """


_ENDED = f"""
    SELECT * FROM (
        SELECT r.id, r.custom_id, status,
               CASE WHEN octet_length(response) <= $3 THEN response END AS response,
               error_code, error_message, revision, finished_at, octet_length(response) AS size,
               {fits("x.response", "r.id", _PAGE_BYTES)} AS fits
        FROM ({_next_lines("id, seq, custom_id", GROUP)}) r LEFT JOIN LATERAL (
            SELECT status, response, error_code, error_message, revision, finished_at
            FROM ledger.results WHERE seq = r.seq LIMIT 1
        ) x ON true
    ) sized WHERE fits ORDER BY id
"""

_RUNNING = """
    SELECT seq FROM ledger.queue WHERE replica IS NOT NULL
      AND (flow IN (SELECT id FROM ledger.flows WHERE batch_id = $1)) IS TRUE
"""

_UNFINISHED_AMONG_NEXT = f"""
    WITH page (seqs) AS (
        SELECT ARRAY(
            SELECT seq FROM (
                SELECT batch_id, seq FROM ledger.requests
                WHERE (batch_id, seq) > ($1, $2) AND batch_id IS NOT NULL
                ORDER BY batch_id, seq LIMIT {GROUP}
            ) entries WHERE batch_id = $1
        )
    )
    SELECT ARRAY(SELECT seq FROM ledger.queue WHERE seq = ANY (seqs)), seqs[{GROUP}] FROM page
"""

_BACKLOGS = f"""
    SELECT coalesce(sum(unfinished), 0)::bigint,
           coalesce(sum(unfinished) FILTER (WHERE batch_id = $2), 0)::bigint
    FROM {COUNTED} WHERE tenant = $1
"""

_HAS_UNFINISHED = f"SELECT FROM {COUNTED} WHERE batch_id = $1 HAVING sum(unfinished) > 0"


async def ended_after(
    database: Database, batch_id: str, line: int
) -> tuple[list[EndedLine], int | None]:
    """Return the ended lines of the next page, and the line to continue after (None at the end)."""
    memory.release("answer")  # The previous page's reservation.
    start, most = ids.to_uuid(ids.from_line(batch_id, line)), _PAGE_BYTES
    rows = await database.fetch(_ENDED, batch_id, start, most)
    # A line that is larger than a page is the page's last.
    while rows and (size := rows[-1]["size"] or 0) > most:
        await memory.reserve("answer", most := size)
        rows = await database.fetch(_ENDED, batch_id, start, most)
    ended = [
        EndedLine(ids.line_of(row["id"]), ids.from_hex(row["id"].hex), *row[1:8])
        for row in rows
        if row["status"]
    ]
    return ended, ids.line_of(rows[-1]["id"]) if rows else None


async def admitted_after(database: Database, batch_id: str, line: int) -> list[int]:
    """Return the numbers of the next admitted lines."""
    start = ids.to_uuid(ids.from_line(batch_id, line))
    rows = await database.fetch(_next_lines("id", _NUMBERS_GROUP), batch_id, start)
    return [ids.line_of(row["id"]) for row in rows]


async def stop_running(database: Database, batch_id: str, status: str) -> None:
    seqs = [row["seq"] for row in await database.fetch(_RUNNING, batch_id)]
    await completion.stop_lines(database, seqs, status)


async def stop_after(database: Database, batch_id: str, seq: int, status: str) -> int | None:
    """End the next group of lines, skipping locked rows.

    Return the `seq` to continue after, or None at the end.
    """
    [(seqs, reached)] = await database.fetch(_UNFINISHED_AMONG_NEXT, batch_id, seq)
    await completion.stop_lines(database, seqs, status)
    return None if reached is None else int(reached)


async def backlogs(database: Database, tenant: str, batch_id: str) -> tuple[int, int]:
    """Return the tenant's count of unfinished requests, and how many of them are in the batch."""
    [(in_all, own)] = await database.fetch(_BACKLOGS, tenant, batch_id)
    return in_all, own


async def has_unfinished(database: Database, batch_id: str) -> bool:
    return bool(await database.fetch(_HAS_UNFINISHED, batch_id))
