"""The audit list. An entry is written before its action, so no action can go unrecorded."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import orjson

from queue_service.ledger.db.database import Database

_BEGIN = """
    INSERT INTO ledger.audit (key_id, action, tenant, details) VALUES ($1, $2, $3, $4) RETURNING id
"""

_PAGE = """
    SELECT a.id, at, key_id, k.name, action, a.tenant, status, details
    FROM ledger.audit a LEFT JOIN ledger.api_keys k ON k.id = key_id
    WHERE a.id < coalesce($2::bigint, 9223372036854775807) AND ($1::text IS NULL OR a.tenant = $1)
    ORDER BY a.id DESC LIMIT $3
"""

_DELETE_OLD = """
    DELETE FROM ledger.audit WHERE id = ANY (ARRAY(
        SELECT id FROM (SELECT id, at FROM ledger.audit ORDER BY id LIMIT 5000) oldest
        WHERE at < now() - $1 * interval '1 second'
    ))
"""


@dataclass(frozen=True, slots=True)
class Entry:
    """One action of an admin."""

    id: int
    at: datetime
    key_id: str | None
    key_name: str | None
    action: str
    tenant: str | None
    status: int | None
    details: dict[str, Any]


async def begin(
    database: Database, key_id: str | None, action: str, tenant: str | None, details: dict[str, Any]
) -> int:
    [(entry_id,)] = await database.fetch(_BEGIN, key_id, action, tenant, orjson.dumps(details))
    return int(entry_id)


async def finish(
    database: Database, entry_id: int, tenant: str | None, status: int, details: dict[str, Any]
) -> None:
    """Add the outcome, and whatever else has become known during the action."""
    statement = "UPDATE ledger.audit SET tenant = $2, status = $3, details = $4 WHERE id = $1"
    await database.fetch(statement, entry_id, tenant, status, orjson.dumps(details))


async def page(
    database: Database, tenant: str | None, after: int | None, limit: int
) -> list[Entry]:
    """Return entries, newest first."""
    rows = await database.fetch(_PAGE, tenant, after, limit)
    return [Entry(*(*row[:-1], orjson.loads(row["details"]))) for row in rows]


async def delete_old(database: Database, age: float) -> None:
    await database.fetch(_DELETE_OLD, age)
