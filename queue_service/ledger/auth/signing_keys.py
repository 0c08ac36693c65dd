"""Signing secrets that all API processes share, so that each accepts the others' tokens."""

import secrets

from queue_service.ledger.db.database import Database

# The no-op update makes the statement return a row that another process has just inserted.
_GET = """
    INSERT INTO ledger.signing_keys AS k (purpose, secret) VALUES ($1, $2)
    ON CONFLICT (purpose) DO UPDATE SET secret = k.secret RETURNING secret
"""


async def get(database: Database, purpose: str) -> bytes:
    """Return the secret for a purpose, creating it on first use."""
    [row] = await database.fetch(_GET, purpose, secrets.token_bytes(32))
    return bytes(row["secret"])
