"""Create, publish, list and delete files.

A file is first a *draft* (it has no purpose yet), then *listed*, then *withdrawn* (it has a purpose
and is unlisted). Drafts and listed files count toward their tenant's total. Parts are added only to
a draft, and removed only from a withdrawn file. Each statement locks one file, and then its
tenant's total.
"""

import re
import secrets
from dataclasses import dataclass
from datetime import datetime

from queue_service.ledger.db.database import Database, Fetcher, to_storable

ID_PATTERN = r"^file-[0-9a-f]{30}$"

_NO_LIMIT = 2**63 - 1
_COLUMNS = "id, size, purpose, filename, created_at, expires_at"
_VISIBLE = "is_listed AND expires_at > now()"

# The id starts with a timestamp, so a listing can continue from a deleted file.
_BEGIN = """
WITH total AS (
    INSERT INTO ledger.file_totals (tenant, size) VALUES ($1, 0) ON CONFLICT DO NOTHING
)
INSERT INTO ledger.files (id, tenant, location, expires_at)
VALUES (
    'file-' || lpad(to_hex((extract(epoch FROM now()) * 1000000)::bigint), 14, '0') || $2,
    $1, $3, now() + make_interval(secs => $4)
)
RETURNING id
"""

_KEEP = """
UPDATE ledger.files SET expires_at = now() + make_interval(secs => $2)
WHERE id = $1 AND purpose IS NULL RETURNING true
"""

_APPEND = """
WITH draft AS (
    SELECT tenant, size FROM ledger.files WHERE id = $1 AND purpose IS NULL FOR NO KEY UPDATE
), counted AS (
    UPDATE ledger.file_totals t SET size = t.size + $3::bigint FROM draft
    WHERE t.tenant = draft.tenant AND draft.size = $2 AND t.size + $3 <= $5 RETURNING true
), part AS (
    INSERT INTO ledger.file_parts (file_id, start, data) SELECT $1, $2, $4 FROM counted
), grown AS (
    UPDATE ledger.files SET size = size + $3, expires_at = now() + make_interval(secs => $6)
    FROM counted WHERE id = $1
)
SELECT size > $2 OR EXISTS (SELECT FROM counted) AS is_stored FROM draft
"""

# A file that took long to write still gets half of its lifetime.
_PUBLISH = f"""
UPDATE ledger.files SET is_listed = true, purpose = $2, filename = $3, expires_at = greatest(
    created_at + make_interval(secs => $4), now() + make_interval(secs => $4 / 2)
)
WHERE id = $1 AND (purpose IS NULL OR is_listed) RETURNING {_COLUMNS}
"""

_WITHDRAW = """
WITH withdrawn AS (
    UPDATE ledger.files SET is_listed = false, purpose = '', filename = NULL,
        expires_at = now() + make_interval(secs => $2)
    WHERE id = $1 AND {which} RETURNING tenant, size
)
UPDATE ledger.file_totals t SET size = t.size - withdrawn.size FROM withdrawn
WHERE t.tenant = withdrawn.tenant RETURNING true
"""

_PAGE = f"""
SELECT {_COLUMNS} FROM ledger.files
WHERE tenant = $1 AND {_VISIBLE} AND ($2::text IS NULL OR id {{beyond}} $2)
    AND ($3::text IS NULL OR purpose = $3)
ORDER BY id {{order}} LIMIT $4
"""


class FileGoneError(Exception):
    """The file's content, or some of it, is no longer there."""


class StorageQuotaError(Exception):
    """The tenant's files would exceed its `max_stored_bytes`."""


@dataclass(frozen=True, slots=True)
class File:
    """A listed file's metadata."""

    id: str
    size: int
    purpose: str
    filename: str
    created_at: datetime
    expires_at: datetime


@dataclass(frozen=True, slots=True)
class DraftLimits:
    """The limits on a draft."""

    limit: int | None
    """The most bytes that the tenant's files may total."""
    seconds: float
    """How long the draft lasts after each write."""


def is_id(text: str) -> bool:
    return re.fullmatch(ID_PATTERN, text) is not None


async def begin(database: Database, tenant: str, location: str | None, seconds: float) -> str:
    """Create a draft that lasts for `seconds`, and return its id."""
    rows = await database.fetch(_BEGIN, tenant, secrets.token_hex(8), location, seconds)
    return str(rows[0]["id"])


async def keep(database: Database, file_id: str, seconds: float) -> None:
    if not await database.fetch(_KEEP, file_id, seconds):
        raise _swept(file_id)


async def append(
    database: Database, file_id: str, start: int, size: int, data: bytes | None, limits: DraftLimits
) -> None:
    """Add a part. `data` is None if an object store holds it. Idempotent."""
    limit = _NO_LIMIT if limits.limit is None else min(limits.limit, _NO_LIMIT)
    rows = await database.fetch(_APPEND, file_id, start, size, data, limit, limits.seconds)
    if not rows:
        raise _swept(file_id)
    if not rows[0]["is_stored"]:
        raise StorageQuotaError


async def publish(
    through: Fetcher, file_id: str, *, purpose: str, filename: str, seconds: float
) -> File:
    """List a finished draft, which expires `seconds` after its creation. Idempotent."""
    if not (
        rows := await through.fetch(_PUBLISH, file_id, purpose, to_storable(filename), seconds)
    ):
        raise _swept(file_id)
    return File(*rows[0])


async def discard(through: Fetcher, file_id: str, seconds: float = 0) -> None:
    """Withdraw a draft, for the sweep to delete after `seconds`. A listed file is unchanged."""
    await through.fetch(_WITHDRAW.format(which="purpose IS NULL"), file_id, seconds)


async def delete(database: Database, tenant: str, file_id: str) -> bool:
    statement = _WITHDRAW.format(which=f"tenant = $3 AND {_VISIBLE}")
    return is_id(file_id) and bool(await database.fetch(statement, file_id, 0, tenant))


async def expire(database: Database, file_id: str) -> None:
    which = "(is_listed OR purpose IS NULL) AND expires_at <= now()"
    await database.fetch(_WITHDRAW.format(which=which), file_id, 0)


async def find(through: Fetcher, tenant: str, file_id: str) -> File | None:
    statement = f"SELECT {_COLUMNS} FROM ledger.files WHERE id = $1 AND tenant = $2 AND {_VISIBLE}"
    rows = await through.fetch(statement, file_id, tenant) if is_id(file_id) else []
    return File(*rows[0]) if rows else None


async def page(
    database: Database,
    tenant: str,
    *,
    after: str | None,
    purpose: str | None,
    newest_first: bool,
    limit: int,
) -> list[File]:
    beyond, order = ("<", "DESC") if newest_first else (">", "ASC")
    statement = _PAGE.format(beyond=beyond, order=order)
    return [File(*row) for row in await database.fetch(statement, tenant, after, purpose, limit)]


async def stored_bytes(database: Database, tenant: str) -> int:
    rows = await database.fetch("SELECT size FROM ledger.file_totals WHERE tenant = $1", tenant)
    return int(rows[0]["size"]) if rows else 0


def _swept(file_id: str) -> FileGoneError:
    return FileGoneError(f"The file {file_id} was discarded before it was published.")
