"""The secrets that sign a tenant's webhooks."""

import base64
import secrets

from queue_service.ledger.database import Database
from queue_service.settings import Settings

# The update changes nothing; it makes the statement return the secret that was there first.
_GET_OR_MAKE = """
    INSERT INTO ledger.webhook_secrets (tenant, secret) VALUES ($1, $2)
    ON CONFLICT (tenant) WHERE expires_at IS NULL DO UPDATE SET tenant = excluded.tenant
    RETURNING secret
"""


async def webhook_secrets(database: Database, settings: Settings, tenant: str) -> list[str]:
    """Those in the settings, or else one that is generated once and kept."""
    if listed := settings.tenant(tenant).webhook_secrets:
        return [secret.get_secret_value() for secret in listed]
    fresh = "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()
    return [row["secret"] for row in await database.fetch(_GET_OR_MAKE, tenant, fresh)]
