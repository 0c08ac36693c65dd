"""A budget from one period to the next."""

from queue_service.consumers.maintenance.budgets import BudgetCounter
from queue_service.ledger.queue import completion, outbox
from queue_service.ledger.stats import demand, health
from queue_service.protocol.usage import Usage
from queue_service.settings import parse_settings
from tests.support.claiming import claim_next

BUDGET = {"tokens": 10, "per": "month", "webhook": "https://example.com/budgets"}
SETTINGS = parse_settings({"tenants": {"default": {"budget": BUDGET}}})


async def test_held_work_asks_for_no_replicas_and_runs_in_the_next_month(
    database, admit, new_holder
):
    holder = await new_holder()
    await admit({}, {}, {})
    for left in (2, 1):
        [claim] = await claim_next(database, holder, 1)
        done = completion.Completion(claim, response=b"{}", usage=Usage(3, 0, 7, 0))
        await completion.finish(database, [done])
        for _ in range(2):
            await BudgetCounter(SETTINGS, database).update()
        assert await claim_next(database, holder, 1) == []
        assert not (await demand.read(database, SETTINGS))["chat"].has_work
        assert (await health.outbox_backlogs(database))[0].owed == 2 * (3 - left)
        alerts = await outbox.take(
            database, "alert", busy={}, per_destination=9, limit=9, seconds=60
        )
        assert [alert.status["status"] for alert in alerts] == ["warning", "exhausted"]

        await database.fetch("UPDATE ledger.meters SET hour = hour - interval '1 month'")
        await database.fetch("UPDATE ledger.budgets SET resets_at = resets_at - interval '1 month'")
        assert (await demand.read(database, SETTINGS))["chat"].queued == left
        await BudgetCounter(SETTINGS, database).update()
