"""What the status of a queued request costs, at the back of a small backlog and a large one.

It times the API's own lookup on a real ledger, without HTTP, which would add the same to each case.
The cases take turns in a random order, so that machine noise affects them equally.
"""

import argparse
import asyncio
import random
import statistics
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

from benchmarks.ledger_load import fill, new_ledger, running_postgres
from benchmarks.report import machine
from queue_service.api.reads.positions import QueuePositions
from queue_service.ledger.db.database import Database
from queue_service.ledger.queue import completion
from queue_service.ledger.requests import statuses
from queue_service.protocol import ids

SMALL = 10_000
TENANTS = 1000
PAGE = 1000

_LAST = """
    SELECT id FROM ledger.queue JOIN ledger.requests USING (seq) ORDER BY seq DESC LIMIT $1
"""


@dataclass
class Case:
    name: str
    database: Database
    places: QueuePositions
    request_ids: list[str]
    position: int | None = None
    times: list[float] = field(default_factory=list)

    async def step(self) -> None:
        started = time.perf_counter()
        known = await statuses.known(self.database, "bulk", self.request_ids)
        await self.places.add([found.status for found in known.values() if found.status])
        self.times.append(1000 * (time.perf_counter() - started))
        self.position = (known[self.request_ids[0]].status or {})["position"]


async def new_case(name: str, database: Database, count: int = 1) -> Case:
    request_ids = [ids.from_hex(row["id"].hex) for row in await database.fetch(_LAST, count)]
    return Case(name, database, QueuePositions(database), request_ids)


async def compare(server: str, backlog: int, samples: int) -> list[Case]:
    async with AsyncExitStack() as stack:
        small, large, gapped, crowded = [
            await stack.enter_async_context(new_ledger(server)) for _ in range(4)
        ]
        await fill(small, "bulk", SMALL)
        await fill(large, "bulk", backlog)
        await fill(gapped, "bulk", 3 * SMALL)
        await completion.cancel(gapped, range(SMALL // 2, 5 * SMALL // 2))
        for tenant in range(TENANTS - 1):
            await fill(crowded, f"tenant-{tenant}", SMALL // TENANTS)
        await fill(crowded, "bulk", SMALL // TENANTS)
        cases = [
            await new_case(f"{SMALL:,} queued", small),
            await new_case(f"{backlog:,} queued", large),
            await new_case(f"{SMALL:,} queued around {2 * SMALL:,} cancelled", gapped),
            await new_case(f"{SMALL:,} queued by {TENANTS:,} tenants", crowded),
            await new_case(f"{PAGE:,} statuses at once, {backlog:,} queued", large, PAGE),
        ]
        chance = random.Random(0)
        for _ in range(samples):
            for case in chance.sample(cases, len(cases)):
                await case.step()
        return cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backlog", type=int, default=1_000_000)
    parser.add_argument("--samples", type=int, default=200)
    options = parser.parse_args()
    with running_postgres() as server:
        cases = asyncio.run(compare(server, options.backlog, options.samples))
    print(machine())
    base = statistics.median(cases[0].times)
    for case in cases:
        median, p99 = statistics.median(case.times), statistics.quantiles(case.times, n=100)[98]
        cost = f"{median:.2f} ms, p99 {p99:.2f}, ratio {median / base:.2f}"
        print(f"{cost}, position {case.position}: {case.name}")


if __name__ == "__main__":
    main()
