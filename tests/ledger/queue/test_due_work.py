import math

import pytest

from queue_service.ledger.queue import claims, due_work
from tests.support.claiming import claim_next


async def test_it_tells_when_the_next_expiry_retry_and_lease_are_due(database, admit, new_holder):
    assert (await due_work.read(database)).soonest == math.inf
    await admit({"expires_in": 3000}, {"expires_in": 3000})
    first, _ = await claim_next(database, await new_holder(2000), 2)
    await claims.postpone(database, {first: 1000})
    due = await due_work.read(database)
    assert (due.soonest, due.lease, due.expiry) == pytest.approx((1000, 2000, 3000), abs=100)
    assert (due.has_running, due.has_orphans) == (True, False)

    await database.fetch("DELETE FROM ledger.replicas")
    assert (await due_work.read(database)).has_orphans
