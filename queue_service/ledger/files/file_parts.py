"""Read the parts of files, and delete those of expired files."""

from dataclasses import dataclass

from queue_service.ledger.db.database import Database

DUE_GROUP = 100
PART_GROUP = 16

_IS_OVER = "purpose IS NOT NULL AND NOT is_listed AND expires_at <= now()"

_PART = """
SELECT f.size AS file_size, f.location, p.start, p.data, coalesce(
    (SELECT min(start) FROM ledger.file_parts WHERE file_id = $1 AND start > $2), f.size
) AS stop
FROM ledger.files f LEFT JOIN LATERAL (
    SELECT start, data FROM ledger.file_parts WHERE file_id = $1 AND start <= $2
    ORDER BY start DESC LIMIT 1
) p ON true
WHERE f.id = $1
"""

_DUE = f"""
SELECT id, location FROM ledger.files WHERE expires_at <= now() ORDER BY expires_at
LIMIT {DUE_GROUP}
"""

_IS_FREE = f"""
SELECT NOT EXISTS (
    SELECT FROM ledger.batches b WHERE b.tenant = f.tenant AND b.ended_at IS NULL
        AND NOT b.is_loaded AND f.id IN (b.input_file_id, b.only_file_id)
) AS is_free
FROM ledger.files f WHERE id = $1 AND {_IS_OVER}
"""

_POSTPONE = f"""
UPDATE ledger.files SET expires_at = now() + make_interval(secs => $2)
WHERE id = $1 AND {_IS_OVER}
"""


@dataclass(frozen=True, slots=True)
class FilePart:
    """The part of a file that contains some offset."""

    file_size: int
    location: str | None
    start: int | None
    """None if the file is empty, or the sweep has deleted the part."""
    data: bytes | None
    stop: int


async def part_at(database: Database, file_id: str, offset: int) -> FilePart | None:
    rows = await database.fetch(_PART, file_id, offset)
    return FilePart(*rows[0]) if rows else None


async def due(database: Database) -> list[tuple[str, str | None]]:
    """Return the ids and locations of a group of expired files."""
    return [(row["id"], row["location"]) for row in await database.fetch(_DUE)]


async def is_free(database: Database, file_id: str) -> bool:
    """Return whether a file is withdrawn and expired, and no batch still has to read it."""
    return any(row["is_free"] for row in await database.fetch(_IS_FREE, file_id))


async def postpone(database: Database, file_id: str, seconds: float) -> None:
    await database.fetch(_POSTPONE, file_id, seconds)


async def first_parts(database: Database, file_id: str) -> list[int]:
    statement = "SELECT start FROM ledger.file_parts WHERE file_id = $1 ORDER BY start LIMIT $2"
    return [row["start"] for row in await database.fetch(statement, file_id, PART_GROUP)]


async def drop_parts(database: Database, file_id: str, last: int) -> None:
    statement = "DELETE FROM ledger.file_parts WHERE file_id = $1 AND start <= $2"
    await database.fetch(statement, file_id, last)


async def drop_file(database: Database, file_id: str) -> None:
    await database.fetch(f"DELETE FROM ledger.files WHERE id = $1 AND {_IS_OVER}", file_id)
