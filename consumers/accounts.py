"""Upkeep's care of what tenants have used: it gets its price, and is forgotten in the end."""

import asyncio
from functools import partial

from queue_service.consumers.pacing import keep_trying
from queue_service.ledger import stopped_claims, usage
from queue_service.ledger.database import Database
from queue_service.settings import Settings

_ROUND_SECONDS = 5


async def keep_accounts(settings: Settings, database: Database) -> None:
    settle = partial(usage.settle, database, settings.prices)
    forget = partial(usage.forget_old, database, settings.retention.usage)
    while True:
        counts = [await keep_trying("usage", step) for step in (settle, forget)]
        if max(counts) < usage.GROUP:
            await keep_trying("usage", partial(stopped_claims.forget_old, database))
            await asyncio.sleep(_ROUND_SECONDS)
