"""Secrets that every API process shares, so that each honours what another has signed."""

import secrets

from queue_service.ledger.db.database import Database

# The update changes nothing. It makes the statement return a row that another has just added.
_GET = """
    INSERT INTO ledger.signing_keys AS k (purpose, secret) VALUES ($1, $2)
    ON CONFLICT (purpose) DO UPDATE SET secret = k.secret RETURNING secret
"""


async def get(database: Database, purpose: str) -> bytes:
    """The first call makes it."""
    [row] = await database.fetch(_GET, purpose, secrets.token_bytes(32))
    return bytes(row["secret"])
