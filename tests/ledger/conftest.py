from datetime import UTC, datetime
from uuid import uuid4

import pytest

from queue_service.acceptance.rules import Arrival, accept
from queue_service.ledger.queue import admission, leases
from queue_service.protocol import ids
from tests.support.ledger import SETTINGS


@pytest.fixture
def admit(database):
    """Admit envelopes, and return their ids."""

    async def admit(*documents, tenant="default", settings=SETTINGS):
        requests = [
            accept({"prompt": "Hi"} | d, Arrival(tenant, datetime.now(UTC), ids.fresh()), settings)
            for d in documents
        ]
        await admission.admit(database, requests, {})
        return [request.id for request in requests]

    return admit


@pytest.fixture
def new_holder(database):
    """A replica with a lease. A negative time gives one that has already run out."""

    async def new_holder(seconds=60, name=None, model="chat"):
        holder = leases.LeaseHolder(
            id=uuid4(), name=name or uuid4().hex, model=model, host="h", pid=1
        )
        await leases.renew(database, holder, seconds)
        return holder

    return new_holder
