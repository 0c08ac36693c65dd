"""The stack's own admin API key, used under `auth: keys` to watch models and run jobs."""

from queue_service.ledger.auth import keys
from queue_service.ledger.db.database import LedgerUnavailableError
from queue_service.settings.sources import DEFAULT_TENANT
from queue_service.tools.local import StackError
from queue_service.tools.local.folder import DataFolder, write_private
from queue_service.tools.local.postgres import Postgres


def read_own_key(folder: DataFolder) -> str | None:
    try:
        return (folder.path / "state" / "api-key").read_text()
    except FileNotFoundError:
        return None


async def provide_own_key(folder: DataFolder, postgres: Postgres) -> str:
    """Return the key from an earlier start, or create one if it is missing or revoked."""
    try:
        async with postgres.open_ledger() as ledger:
            secret = read_own_key(folder)
            if secret and keys.hashed(secret) in (await keys.live(ledger)).callers:
                return secret
            secret, _ = await keys.create(ledger, DEFAULT_TENANT, admin=True, name="dev's own")
    except (LedgerUnavailableError, keys.TooManyKeysError) as error:
        raise StackError(f"Can't make the stack's own API key: {error}") from None
    write_private(folder.subfolder("state") / "api-key", secret)
    return secret
