"""Which tenants exist. A tenant needs no entry in the settings, so the ledger knows some too."""

from queue_service.base import wording
from queue_service.ledger.db.database import Database
from queue_service.ledger.tenants import names
from queue_service.protocol.envelope import RefusedError
from queue_service.settings import Settings
from queue_service.settings.sources import DEFAULT_TENANT


async def all_tenants(settings: Settings, database: Database) -> set[str]:
    return _in_settings(settings) | await names.read(database)


async def check_tenant(name: str, settings: Settings, database: Database) -> None:
    """Raise a 404 for an unknown name: an action on a misspelt one would silently do nothing."""
    if name in _in_settings(settings):
        return
    if name not in (known := await all_tenants(settings, database)):
        message = wording.unknown("tenant", name, known)
        raise RefusedError("tenant_not_found", message, param="tenant", http_status=404)


def _in_settings(settings: Settings) -> set[str]:
    return {DEFAULT_TENANT, *settings.tenants, *(source.tenant for source in settings.sources)}
