"""A batch's requests. Their ids end in their line numbers, so the index of ids has input order."""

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
    """SQL for whether `id` is that of a line of a batch."""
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
    """Those of the next lines that have ended, and the line to go on after, or None at the end."""
    memory.release("answer")  # That of the page before.
    start, most = ids.to_uuid(ids.from_line(batch_id, line)), _PAGE_BYTES
    rows = await database.fetch(_ENDED, batch_id, start, most)
    # A line that is larger than a page ends it.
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
    """The numbers of the next lines that the ledger has."""
    start = ids.to_uuid(ids.from_line(batch_id, line))
    rows = await database.fetch(_next_lines("id", _NUMBERS_GROUP), batch_id, start)
    return [ids.line_of(row["id"]) for row in rows]


async def stop_running(database: Database, batch_id: str, status: str) -> None:
    seqs = [row["seq"] for row in await database.fetch(_RUNNING, batch_id)]
    await completion.stop_lines(database, seqs, status)


async def stop_after(database: Database, batch_id: str, seq: int, status: str) -> int | None:
    """End a group of lines but the busy ones. Return the `seq` to go on after, None at the end."""
    [(seqs, reached)] = await database.fetch(_UNFINISHED_AMONG_NEXT, batch_id, seq)
    await completion.stop_lines(database, seqs, status)
    return None if reached is None else int(reached)


async def backlogs(database: Database, tenant: str, batch_id: str) -> tuple[int, int]:
    """How many requests of the tenant are unfinished, and how many of those are the batch's."""
    [(in_all, own)] = await database.fetch(_BACKLOGS, tenant, batch_id)
    return in_all, own


async def has_unfinished(database: Database, batch_id: str) -> bool:
    return bool(await database.fetch(_HAS_UNFINISHED, batch_id))
