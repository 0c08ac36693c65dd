"""The request that a dead letter becomes when it is replayed, and whether it has."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from queue_service.kafka.dead_letters import Origin
from queue_service.kafka.sources import replay_id
from queue_service.ledger.db.database import Database, LedgerUnavailableError
from queue_service.ledger.requests import statuses
from queue_service.protocol import ids
from queue_service.settings import Settings
from queue_service.settings.service import DEFAULT_TENANT

_LOOKUP_IDS = 100


class Becoming(NamedTuple):
    """The request that a letter becomes."""

    tenant: str
    id: str


def becoming(settings: Settings, origin: Origin | None, key: str, mark: str) -> Becoming:
    if source := origin and settings.source(origin.topic):
        return Becoming(source.tenant, replay_id(source, mark))
    return Becoming(DEFAULT_TENANT, ids.from_key(DEFAULT_TENANT, key))


class States:
    """What the ledger knows of replays. Listing and replaying both go on without it."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.outage: str | None = None

    async def of(self, requests: Collection[Becoming]) -> dict[str, str]:
        by_tenant = defaultdict(list)
        for tenant, request_id in requests:
            by_tenant[tenant].append(request_id)
        found: dict[str, str] = {}
        for tenant, wanted in by_tenant.items():
            for start in range(0, len(wanted), _LOOKUP_IDS):
                found |= await self._look_up(tenant, wanted[start : start + _LOOKUP_IDS])
        return found

    async def _look_up(self, tenant: str, request_ids: list[str]) -> dict[str, str]:
        try:
            known = {} if self.outage else await statuses.known(self._database, tenant, request_ids)
        except LedgerUnavailableError as error:
            known, self.outage = {}, str(error)
        return {i: k.status["status"] if k.status else "erased" for i, k in known.items()}
