import asyncio

from queue_service.turns import in_turns


async def test_other_tasks_run_between_turns(monkeypatch):
    monkeypatch.setattr("queue_service.turns.TURN_SECONDS", 0)
    order = []
    async for item in in_turns("ab"):
        order.append(item)
        asyncio.get_running_loop().call_soon(order.append, "other")
    assert order == ["a", "other", "b"]
