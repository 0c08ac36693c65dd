from queue_service.ledger.fleet import fleet
from queue_service.ledger.queue import completion
from queue_service.ledger.stats import health
from tests.support.claiming import claim_next


async def test_deliveries_are_counted_whether_due_or_postponed(database, admit, new_holder):
    assert [(d.owed, d.oldest_seconds) for d in await health.outbox_backlogs(database)] == [
        (0, None)
    ] * 2
    await admit({"webhook": "https://example.com/a"}, {"webhook": "https://example.com/b"}, {})
    held = await claim_next(database, await new_holder(), 3)
    await completion.finish(
        database, [completion.Completion(claim, response=b"{}") for claim in held]
    )
    await database.fetch("""
        UPDATE ledger.outbox SET retry_at = now(), created_at = now() - interval '1 h'
        WHERE id = (SELECT max(id) FROM ledger.outbox WHERE kind = 'webhook')
    """)
    webhooks, topics = await health.outbox_backlogs(database)
    assert (webhooks.owed, topics.owed) == (2, 3)
    assert topics.oldest_seconds < 3600 <= webhooks.oldest_seconds


async def test_a_leader_is_seen(database):
    assert not (await health.read(database)).has_leader
    async with fleet.leadership(database, lambda: None):
        assert (await health.read(database)).has_leader


async def test_a_transaction_counts_once_it_holds_vacuum_back(database):
    async with database.session() as other:
        await other.execute("BEGIN; SELECT pg_sleep(0.2)")
        assert await health.oldest_transaction(database) == health.Transaction()
        await other.execute("SELECT pg_current_xact_id()")
        oldest = await health.oldest_transaction(database)
        assert oldest.pid == other.get_server_pid()
        assert oldest.seconds >= 0.2
