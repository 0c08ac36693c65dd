"""The secrets that sign a tenant's webhooks: its current one, and those that it replaced."""

import base64
import secrets
from collections.abc import Collection

from queue_service.ledger.db.database import WEBHOOK_SECRET_LOCK, Database
from queue_service.settings import Settings

MAX_SECRETS = 8
"""The limit per tenant. Each secret adds a signature to every delivery."""


_SIGNING = """
    SELECT tenant, secret FROM ledger.webhook_secrets
    WHERE tenant = ANY ($1) AND (expires_at IS NULL OR expires_at > statement_timestamp())
    ORDER BY expires_at DESC NULLS FIRST
"""

_MAKE = """
    INSERT INTO ledger.webhook_secrets (tenant, secret) SELECT * FROM unnest($1::text[], $2::text[])
    ON CONFLICT (tenant) WHERE expires_at IS NULL DO NOTHING
"""

# No old secret outlasts the grace period, so a grace of 0 expires all that may have leaked. The
# microsecond offsets make older secrets expire first.
_RETIRE = """
    UPDATE ledger.webhook_secrets s SET expires_at = least(
        expires_at,
        statement_timestamp() + $2 * interval '1 second' - age * interval '1 microsecond'
    )
    FROM (
        SELECT secret, row_number() OVER (ORDER BY expires_at DESC NULLS FIRST) AS age
        FROM ledger.webhook_secrets WHERE tenant = $1
    ) aged
    WHERE s.tenant = $1 AND s.secret = aged.secret
"""

_KEEP_ONLY = "DELETE FROM ledger.webhook_secrets WHERE tenant = $1 AND secret <> ALL ($2)"


async def webhook_secrets(
    database: Database, settings: Settings, tenants: Collection[str]
) -> dict[str, list[str]]:
    """Return each tenant's secrets: the configured ones, or else generated ones, newest first."""
    found = {t: [s.get_secret_value() for s in settings.tenant(t).webhook_secrets] for t in tenants}
    generated = [tenant for tenant, listed in found.items() if not listed]
    rows = await database.fetch(_SIGNING, generated) if generated else []
    if lacking := list(set(generated) - {row["tenant"] for row in rows}):
        async with database.transaction(WEBHOOK_SECRET_LOCK) as connection:
            await connection.execute(_MAKE, lacking, [_fresh() for _ in lacking])
            rows = await connection.fetch(_SIGNING, generated)
    for row in rows:
        found[row["tenant"]].append(row["secret"])
    return found


async def rotate(database: Database, tenant: str, grace: float) -> list[str]:
    """Create a new secret, and expire the old ones within `grace` seconds.

    Return all, newest first.
    """
    async with database.transaction(WEBHOOK_SECRET_LOCK) as connection:
        await connection.execute(_RETIRE, tenant, grace)
        await connection.execute(_MAKE, [tenant], [_fresh()])
        kept = [row["secret"] for row in await connection.fetch(_SIGNING, [tenant])][:MAX_SECRETS]
        await connection.execute(_KEEP_ONLY, tenant, kept)
    return kept


def _fresh() -> str:
    return "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()
