"""API keys. Only hashes are stored, so a copy of the ledger grants no access."""

import hashlib
import math
import re
import secrets
import string
from dataclasses import dataclass, field
from datetime import datetime

from queue_service.ledger.db.database import KEY_LOCK, Database

MAX_LIVE_KEYS = 10_000
"""Each API process caches all live keys, so that it can authenticate while Postgres is down."""

MAX_NAME_CHARACTERS = 200

MAX_REVOKED_KEYS = 1000
"""Older revoked or expired keys are deleted, which keeps the table small."""

CHANGED = "qs_keys"
"""The channel that is notified when a key is created or revoked."""

_PREFIX = "qs_"
_ALPHABET = string.ascii_letters + string.digits
_LENGTH = 43  # 256 bits, which need no salt and no slow hash.
_FORM = re.compile(rf"{_PREFIX}[{_ALPHABET}]{{{_LENGTH}}}")
_COLUMNS = "id, tenant, admin, name, hint, created_at, revoked_at, expires_at"
_IS_LIVE = "revoked_at IS NULL AND (expires_at > now()) IS NOT FALSE"

_CREATE = f"""
    INSERT INTO ledger.api_keys (id, hash, tenant, admin, name, hint, expires_at)
    SELECT $1, $2, $3, $4, $5, $6, now() + $7 * interval '1 second'
    WHERE (SELECT count(*) FROM ledger.api_keys WHERE {_IS_LIVE}) < $8
    RETURNING {_COLUMNS}
"""

_REVOKE = f"""
    UPDATE ledger.api_keys SET revoked_at = coalesce(revoked_at, clock_timestamp())
    WHERE id = $1 OR hash = $2 RETURNING {_COLUMNS}
"""

_DELETE_OLD = f"""
    DELETE FROM ledger.api_keys WHERE id = ANY (ARRAY(
        SELECT id FROM ledger.api_keys WHERE NOT ({_IS_LIVE})
        ORDER BY least(revoked_at, expires_at) DESC OFFSET $1
    ))
"""

# Returns only the version if it equals the caller's.
_LIVE = f"""
    WITH live AS (SELECT id, hash, tenant, admin, expires_at FROM ledger.api_keys WHERE {_IS_LIVE})
    SELECT version, hash, tenant, admin, id, extract(epoch FROM expires_at)::float8 AS expires_at
    FROM (SELECT sha256(coalesce(string_agg(hash, '' ORDER BY id), '')) AS version FROM live) v
    LEFT JOIN live ON version <> $1
"""


class TooManyKeysError(Exception):
    """The limit on live keys is reached."""


@dataclass(frozen=True, slots=True)
class Caller:
    """The tenant and rights that an API key grants."""

    tenant: str
    admin: bool
    key_id: str | None = field(default=None, compare=False)
    expires_at: float = math.inf


@dataclass(frozen=True, slots=True)
class ApiKey:
    """An API key's record. `hint` holds the key's last characters, so its owner can identify it."""

    id: str
    tenant: str
    admin: bool
    name: str | None
    hint: str
    created_at: datetime
    revoked_at: datetime | None
    expires_at: datetime | None


@dataclass(frozen=True, slots=True)
class LiveKeys:
    """A snapshot of all live keys. `version` changes whenever they do."""

    version: bytes
    callers: dict[bytes, Caller]
    """By the hash of the key."""


def is_key(text: str) -> bool:
    return _FORM.fullmatch(text) is not None


def is_id(text: str) -> bool:
    return re.fullmatch(r"key_[0-9a-f]{16}", text) is not None


def check_name(name: str) -> str:
    if not (name.isprintable() and len(name) <= MAX_NAME_CHARACTERS):
        raise ValueError(f"takes up to {MAX_NAME_CHARACTERS} printable characters")
    return name


def hashed(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()


async def create(
    database: Database,
    tenant: str,
    *,
    admin: bool = False,
    name: str | None = None,
    expires_in: float | None = None,
) -> tuple[str, ApiKey]:
    """Create a key. Return its secret, which can't be read again, and its record."""
    secret = _PREFIX + "".join(secrets.choice(_ALPHABET) for _ in range(_LENGTH))
    key_id, hint = f"key_{secrets.token_hex(8)}", f"{_PREFIX}...{secret[-4:]}"
    async with database.transaction(KEY_LOCK) as connection:
        row = await connection.fetchrow(
            _CREATE, key_id, hashed(secret), tenant, admin, name, hint, expires_in, MAX_LIVE_KEYS
        )
        await connection.execute(_DELETE_OLD, MAX_REVOKED_KEYS)
        await connection.execute(f"NOTIFY {CHANGED}")
    if row is None:
        raise TooManyKeysError(f"There are {MAX_LIVE_KEYS} live keys, the limit. Revoke one first.")
    return secret, ApiKey(*row)


async def revoke(database: Database, id_or_secret: str) -> ApiKey | None:
    """Revoke a key and return its record, or None if it doesn't exist. Idempotent."""
    # The key itself must not reach Postgres, whose log may hold a statement's parameters.
    key_id = id_or_secret if is_id(id_or_secret) else None
    key_hash = hashed(id_or_secret) if is_key(id_or_secret) else None
    async with database.transaction(KEY_LOCK) as connection:
        row = await connection.fetchrow(_REVOKE, key_id, key_hash)
        await connection.execute(_DELETE_OLD, MAX_REVOKED_KEYS)
        await connection.execute(f"NOTIFY {CHANGED}")
    return None if row is None else ApiKey(*row)


async def listed(database: Database, tenant: str | None = None) -> list[ApiKey]:
    """Return all keys, live or not, oldest first."""
    statement = f"""
        SELECT {_COLUMNS} FROM ledger.api_keys WHERE $1::text IS NULL OR tenant = $1
        ORDER BY created_at, id
    """
    return [ApiKey(*row) for row in await database.fetch(statement, tenant)]


async def live_counts(database: Database) -> dict[str, int]:
    """Return how many live keys each tenant has, if it has any key at all."""
    statement = f"SELECT tenant, count(*) FILTER (WHERE {_IS_LIVE}) FROM ledger.api_keys GROUP BY 1"
    return dict(await database.fetch(statement))


async def live(database: Database, known: LiveKeys | None = None) -> LiveKeys:
    """Return the live keys. If they equal `known`, Postgres doesn't send them again."""
    rows = await database.fetch(_LIVE, known.version if known else b"")
    if known and known.version == rows[0]["version"]:
        return known
    callers = {
        row["hash"]: Caller(row["tenant"], row["admin"], row["id"], row["expires_at"] or math.inf)
        for row in rows
        if row["hash"]
    }
    return LiveKeys(rows[0]["version"], callers)
