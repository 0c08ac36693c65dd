"""What a page costs for each criterion beside large backlogs, and how fast groups are acted on.

python -m benchmarks.selecting [--rows N]
"""

import argparse
import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from benchmarks.ledger_load import fill, new_ledger, running_postgres
from queue_service.api.bulk.actions import GROUP
from queue_service.ledger.db.database import Database
from queue_service.ledger.requests import cancellation, retention, selection, statuses
from queue_service.protocol.selector import Selector

_TURN = 1000
_PAGES: list[tuple[str, dict[str, Any]]] = [
    ("huge", {}),
    ("huge", {"status": "queued"}),
    ("huge", {"status": "running"}),
    ("huge", {"status": "cancelled"}),
    ("huge", {"model": "rare"}),
    ("huge", {"custom_id": "rare"}),
    ("huge", {"metadata": {"job": "common"}}),
    ("huge", {"metadata": {"job": "rare"}}),
    ("huge", {"metadata": {"job": "common"}, "model": "rare"}),
    ("huge", {"created_before": "2020-01-01T00:00:00Z"}),
    ("small", {"status": "queued"}),
    ("small", {"status": "cancelled"}),
    ("old", {"status": "queued"}),
    ("old", {"status": "cancelled"}),
    ("old", {"status": "succeeded"}),
]


async def _load(database: Database, rows: int) -> None:
    """`huge` has a backlog and `old` a history, in turns, and both above a few rare requests."""
    for tenant in ("huge", "small", "old"):
        await fill(database, tenant, 30, "rare", custom_id="rare", metadata={"job": "rare"})
    for _ in range(rows // _TURN):
        for tenant in ("huge", "old"):
            await fill(database, tenant, _TURN, metadata={"job": "common"})


async def _time_pages(database: Database) -> None:
    for tenant, criteria in _PAGES:
        selector, seconds = Selector.model_validate(criteria), []
        for _ in range(5):
            began = time.perf_counter()
            page = await statuses.listing(database, tenant, selector, limit=20)
            seconds.append(time.perf_counter() - began)
        cost = f"{1000 * statistics.median(seconds):7.1f} ms"
        print(f"{cost}  {len(page.data):2} found  {tenant:5}  {criteria}")


async def _time_action(
    database: Database,
    name: str,
    tenant: str,
    selector: Selector,
    step: Callable[[list[int]], Awaitable[tuple[int, list[int]]]],
) -> None:
    began, total = time.perf_counter(), 0
    async for found, _ in selection.search(
        database, tenant, selector, selection.SearchRange(), GROUP
    ):
        while found:
            count, left = await step(found[:GROUP])
            total, found = total + count, left + found[GROUP:]
    print(f"{name}: {total:,} at {total / (time.perf_counter() - began):,.0f} a second")


async def _measure(server: str, rows: int) -> None:
    async with new_ledger(server) as database:
        await _load(database, rows)
        queued = Selector(status=["queued", "running"], model="chat")
        await _time_action(
            database, "cancel", "old", queued, partial(cancellation.cancel_group, database)
        )
        await _time_pages(database)
        erase = partial(retention.erase_group, database, keep_id=60)
        await _time_action(database, "erase of ended requests", "old", Selector(), erase)
        await _time_action(database, "erase of queued requests", "huge", Selector(), erase)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000, help="for each of two tenants")
    rows = parser.parse_args().rows
    with running_postgres() as server:
        asyncio.run(_measure(server, rows))


if __name__ == "__main__":
    main()
