"""What a claim costs behind a small backlog and a large one, and with vacuum held back.

One replica's claimant takes groups of 16 from one tenant's backlog and ends them at once, while
maintenance moves the heads. The cases take turns, so that machine noise affects them equally.
"""

import argparse
import asyncio
import statistics
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from uuid import uuid4

from benchmarks.ledger_load import fill, new_ledger, running_postgres, vacuum_held_back
from benchmarks.report import machine
from queue_service.consumers.replica.claiming import Claimant
from queue_service.ledger.db.database import Database
from queue_service.ledger.queue import completion, flows, leases
from queue_service.ledger.queue.completion import Completion

GROUP = 16
SMALL = 10_000


@dataclass
class Case:
    name: str
    database: Database
    claimant: Claimant
    claim_ms: list[float] = field(default_factory=list)
    finish_ms: list[float] = field(default_factory=list)
    survey_ms: list[float] = field(default_factory=list)

    async def step(self) -> None:
        started = time.perf_counter()
        taken = await self.claimant.claim(GROUP)
        claimed = time.perf_counter()
        ended = await completion.finish(self.database, [Completion(c, None, b"{}") for c in taken])
        if ended != GROUP:
            raise SystemExit(f"{self.name}: {ended} requests ended, and not {GROUP}.")
        self.claim_ms.append(1000 * (claimed - started))
        self.finish_ms.append(1000 * (time.perf_counter() - claimed))

    async def survey(self) -> None:
        """What a replica pays once a second, and a new one first of all."""
        await flows.move_heads(self.database)
        started = time.perf_counter()
        await flows.ready_flows(self.database, "chat")
        self.survey_ms.append(1000 * (time.perf_counter() - started))

    async def drain(self, count: int) -> None:
        for step in range(count // GROUP):
            await self.step()
            if step % 100 == 0:
                await flows.move_heads(self.database)
        self.claim_ms, self.finish_ms = [], []


async def new_case(stack: AsyncExitStack, server: str, name: str, backlog: int) -> Case:
    database = await stack.enter_async_context(new_ledger(server))
    await fill(database, "bulk", backlog)
    holder = leases.LeaseHolder(id=uuid4(), name=name, model="chat", host="", pid=0)
    await leases.renew(database, holder, 86_400)
    return Case(name, database, Claimant(database, holder))


async def compare(server: str, backlog: int, drained: int, samples: int) -> list[Case]:
    async with AsyncExitStack() as stack:
        extra = samples * GROUP
        small = await new_case(stack, server, f"{SMALL:,} queued", SMALL + extra // 2)
        large = await new_case(stack, server, f"{backlog:,} queued", backlog + extra)
        name = f"{backlog:,} queued, {drained:,} ended under a snapshot"
        held = await new_case(stack, server, name, backlog + drained + extra)
        await stack.enter_async_context(vacuum_held_back(held.database))
        await held.drain(drained)
        for sample in range(samples):
            for case in (small, large, held):
                await case.step()
                if sample % 10 == 0:
                    await case.survey()
        return [small, large, held]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backlog", type=int, default=1_000_000)
    parser.add_argument("--drained", type=int, default=300_000)
    parser.add_argument("--samples", type=int, default=500)
    options = parser.parse_args()
    with running_postgres() as server:
        cases = asyncio.run(compare(server, options.backlog, options.drained, options.samples))
    print(machine())
    for step in ("claim", "survey", "finish"):
        base = statistics.median(getattr(cases[0], f"{step}_ms"))
        for case in cases:
            times = getattr(case, f"{step}_ms")
            median, p99 = statistics.median(times), statistics.quantiles(times, n=100)[98]
            print(f"{step}: {median:.2f} ms, p99 {p99:.2f}, ratio {median / base:.2f}: {case.name}")


if __name__ == "__main__":
    main()
