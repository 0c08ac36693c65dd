"""How long a single request waits beside another's backlog, on the whole service.

One tenant writes the backlog straight to Kafka, as fast as it can. Single requests for one token
come from a second tenant and from the first: on the idle service, while intake is taking the
backlog in, once it is all queued, and with vacuum held back.
"""

import argparse
import asyncio
import itertools
from collections.abc import Callable
from datetime import datetime

import orjson

from benchmarks.dev_stack import dev_with
from benchmarks.ledger_load import vacuum_held_back
from benchmarks.report import machine, spread
from queue_service import AsyncClient, Status
from queue_service.kafka.writer import Record, Writer
from queue_service.ledger import counters, keys
from queue_service.ledger.database import Database, open_database
from queue_service.settings import KafkaSettings, PostgresSettings

MODEL = {"name": "chat", "engine": {"type": "simulated", "args": {"slots": 64}}}
_GROUP = 5000


async def write_backlog(kafka: KafkaSettings, count: int) -> None:
    writer = Writer(kafka)
    try:
        for start in range(0, count, _GROUP):
            prompts = (f"Describe row {i}." for i in range(start, min(start + _GROUP, count)))
            values = [orjson.dumps({"prompt": prompt}) for prompt in prompts]
            await writer.write([Record(kafka.requests_topic, value, value) for value in values])
    finally:
        await writer.close()


async def load(database: Database, kafka: KafkaSettings, count: int) -> None:
    """Return once that many are queued. Some more are written, since the engine is at work."""
    await asyncio.to_thread(asyncio.run, write_backlog(kafka, count + count // 20 + _GROUP))
    async with asyncio.timeout(900):
        while (await counters.unfinished_by_tenant(database)).get("default", 0) < count:  # noqa: ASYNC110
            await asyncio.sleep(1)


async def probe(
    phase: str, clients: dict[str, AsyncClient], is_over: Callable[[int], bool]
) -> None:
    found: dict[str, list[Status]] = {who: [] for who in clients}
    for _ in itertools.takewhile(lambda done: not is_over(done), itertools.count()):
        for who, client in clients.items():
            handle = await client.submit("Why is the sky blue?", max_tokens=1)
            found[who].append(await handle.result(timeout=600))
            await asyncio.sleep(0.1)
    for who, statuses in found.items():
        claimed = spread([_ms(s.created_at, s.started_at) for s in statuses], ",.0f")
        ended = spread([_ms(s.created_at, s.finished_at) for s in statuses], ",.0f")
        print(f"{phase}, {who}, {len(statuses)} requests: claimed {claimed} ms, ended {ended} ms")


def _ms(start: datetime | None, end: datetime | None) -> float:
    if start is None or end is None:
        raise SystemExit("A status lacks its times.")
    return 1000 * (end - start).total_seconds()


async def measure(facts: dict[str, str], backlog: int, samples: int) -> None:
    async with (
        open_database(PostgresSettings.model_validate({"url": facts["postgres"]})) as database,
        AsyncClient(facts["url"], (await keys.create(database, "second"))[0]) as second,
        AsyncClient(facts["url"], (await keys.create(database, "default"))[0]) as first,
    ):
        clients = {"a second tenant": second, "the backlog's tenant": first}
        await probe("idle", clients, lambda done: done == samples)
        kafka = KafkaSettings(bootstrap_servers=facts["kafka"])
        loading = asyncio.create_task(load(database, kafka, backlog))
        await probe("during intake", clients, lambda _: loading.done())
        await loading
        await probe(f"behind {backlog:,}", clients, lambda done: done == samples)
        async with vacuum_held_back(database):
            await probe("with vacuum held back", clients, lambda done: done == samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backlog", type=int, default=1_000_000)
    parser.add_argument("--samples", type=int, default=30)
    options = parser.parse_args()
    print(machine())
    with dev_with({"auth": "keys", "models": [MODEL]}) as facts:
        asyncio.run(measure(facts, options.backlog, options.samples))


if __name__ == "__main__":
    main()
