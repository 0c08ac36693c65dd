import asyncio

from queue_service.ledger.db import activity
from queue_service.ledger.db.activity import Activity

CHANNEL = "qs_test"


async def test_a_long_sleep_ends_on_a_notification_or_a_lost_connection(database, monkeypatch):
    monkeypatch.setattr(activity, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(activity, "_BUSY_SECONDS", 0)
    cut = """
        SELECT pg_terminate_backend(pid) FROM pg_stat_activity
        WHERE datname = current_database() AND pid <> pg_backend_pid()
    """
    watched = Activity(database, CHANNEL)
    async with asyncio.timeout(30), asyncio.TaskGroup() as tasks:
        await watched.sleep(0, 600)  # It doesn't listen yet, so it can't know of any quiet.
        listening = tasks.create_task(watched.run())
        for statement in (f"NOTIFY {CHANNEL}", cut):
            while not watched.is_quiet:
                await asyncio.sleep(0.01)
            sleeping = tasks.create_task(watched.sleep(0, 600))
            assert not (await asyncio.wait([sleeping], timeout=0.1))[0]
            await database.fetch(statement)
            await sleeping
        listening.cancel()
