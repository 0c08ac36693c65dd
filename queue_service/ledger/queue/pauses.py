"""Pauses. Claiming skips the flows that a pause matches, so no request's row changes."""

from typing import Any, NamedTuple

from queue_service.ledger.db.database import PAUSE_LOCK, Database
from queue_service.ledger.db.notifier import READY
from queue_service.ledger.queue import flows
from queue_service.ledger.queue.counters import COUNTED
from queue_service.protocol.limits import MAX_PAUSES
from queue_service.protocol.pauses import Pause


class Scope(NamedTuple):
    """What a pause applies to. An empty name matches any."""

    tenant: str = ""
    model: str = ""
    source: str = ""
    batch_id: str = ""


class TooManyPausesError(Exception):
    """The tenant has too many pauses. They are limited because every claim reads them."""


_IS_SCOPE = "(tenant, model, source, batch_id) = ($1, $2, $3, $4)"
_OVERLAPS = " AND ".join(
    f"(${place} = '' OR {name} IN ('', ${place}))" for place, name in enumerate(Scope._fields, 1)
)
# No request comes both from a source and in a batch.
_OVERLAPS += " AND ($3 = '' OR batch_id = '') AND ($4 = '' OR source = '')"


def _described(rows: str, viewer: str) -> str:
    return f"""
        SELECT p.*, (
            SELECT coalesce(sum(unfinished), 0)::bigint FROM {COUNTED}
            WHERE {flows.COVERS} AND {viewer} IN ('', f.tenant)
        ) AS unfinished
        FROM {rows} ORDER BY created_at, by_admin
    """


_INSERT = f"""
    INSERT INTO ledger.pauses (tenant, model, source, batch_id, by_admin)
    SELECT $1, $2, $3, $4, $5
    WHERE (SELECT count(*) FROM ledger.pauses WHERE tenant = $1 AND by_admin = $5) < {MAX_PAUSES}
    ON CONFLICT DO NOTHING
"""

_ONE = _described(f"ledger.pauses p WHERE {_IS_SCOPE} AND by_admin = $5", "''")

_LIFT = f"""
    WITH lifted AS (
        DELETE FROM ledger.pauses WHERE {_IS_SCOPE} AND ($5 OR NOT by_admin) RETURNING *
    ), woken AS (
        SELECT count(pg_notify('{READY}', model)) FROM (
            SELECT DISTINCT f.model FROM lifted p JOIN ledger.flows f ON {flows.COVERS}
        ) models
    )
    {_described("lifted p, woken", "''")}
"""

_OVERLAPPING = _described(f"ledger.pauses p WHERE {_OVERLAPS}", "$1")


async def pause(database: Database, scope: Scope, *, by_admin: bool) -> Pause:
    """Create a pause, or return the existing one."""
    async with database.transaction(PAUSE_LOCK) as connection:
        await connection.execute(_INSERT, *scope, by_admin)
        laid = await connection.fetchrow(_ONE, *scope, by_admin)
    if laid is None:
        raise TooManyPausesError
    return _to_pause(laid)


async def resume(database: Database, scope: Scope, *, by_admin: bool) -> list[Pause]:
    """Delete and return the pauses with exactly this scope. Only an admin can lift an admin's."""
    async with database.transaction(PAUSE_LOCK) as connection:
        lifted = await connection.fetch(_LIFT, *scope, by_admin)
    return [_to_pause(row) for row in lifted]


async def overlapping(database: Database, scope: Scope) -> list[Pause]:
    """Return the pauses that overlap the scope, oldest first, with counts for its tenant."""
    return [_to_pause(row) for row in await database.fetch(_OVERLAPPING, *scope)]


def _to_pause(row: Any) -> Pause:
    return Pause(
        batch=row["batch_id"] or None,
        **{name: row[name] or None for name in ("tenant", "model", "source")},
        **{name: row[name] for name in ("by_admin", "created_at", "unfinished")},
    )
