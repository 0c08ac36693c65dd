"""How long a single request waits beside another's backlog, on the whole service.

One tenant writes the backlog as fast as it can, to Kafka or in arrays. Single requests for one
token come from a second tenant and from the first: on the idle service, while intake is taking the
backlog in, once it is all queued, and with vacuum held back.
"""

import argparse
import asyncio
import itertools
from collections.abc import Callable, Iterator
from datetime import datetime

import httpx
import orjson

from benchmarks.dev_stack import dev_with
from benchmarks.ledger_load import vacuum_held_back
from benchmarks.report import machine, spread
from queue_service import AsyncClient, Status
from queue_service.kafka.records import Record
from queue_service.kafka.writer import Writer
from queue_service.ledger.auth import keys
from queue_service.ledger.db.database import Database, open_database
from queue_service.ledger.queue import counters
from queue_service.protocol.limits import MAX_ARRAY_ITEMS
from queue_service.settings import KafkaSettings, PostgresSettings

MODEL = {"name": "chat", "engine": {"type": "simulated", "args": {"slots": 64}}}
_POSTERS = 4


def groups(count: int) -> Iterator[list[dict[str, str]]]:
    for start in range(0, count, MAX_ARRAY_ITEMS):
        yield [{"prompt": f"Describe row {start + i}."} for i in range(MAX_ARRAY_ITEMS)]


async def write_to_kafka(facts: dict[str, str], count: int) -> None:
    kafka = KafkaSettings(bootstrap_servers=facts["kafka"])
    writer = Writer(kafka)
    try:
        for group in groups(count):
            values = map(orjson.dumps, group)
            await writer.write([Record(kafka.requests_topic, value, value) for value in values])
    finally:
        await writer.close()


async def post_arrays(facts: dict[str, str], count: int) -> None:
    unsent, headers = groups(count), {"Authorization": f"Bearer {facts['key']}"}
    async with httpx.AsyncClient(headers=headers, timeout=60, trust_env=False) as http:

        async def post() -> None:
            for group in unsent:
                (await http.post(f"{facts['url']}/v1/requests", json=group)).raise_for_status()

        await asyncio.gather(*(post() for _ in range(_POSTERS)))


PATHS = {"kafka": write_to_kafka, "arrays": post_arrays}


async def load(database: Database, facts: dict[str, str], path: str, count: int) -> None:
    """Return once that many are queued. Some more are written, since the engine is at work."""
    await asyncio.to_thread(asyncio.run, PATHS[path](facts, count + count // 20))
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


async def measure(facts: dict[str, str], path: str, backlog: int, samples: int) -> None:
    async with (
        open_database(PostgresSettings.model_validate({"url": facts["postgres"]})) as database,
        AsyncClient(facts["url"], (await keys.create(database, "second"))[0]) as second,
        AsyncClient(facts["url"], (await keys.create(database, "default"))[0]) as first,
    ):
        clients = {"a second tenant": second, "the backlog's tenant": first}
        await probe("idle", clients, lambda done: done == samples)
        key, _ = await keys.create(database, "default")
        loading = asyncio.create_task(load(database, facts | {"key": key}, path, backlog))
        await probe("during intake", clients, lambda _: loading.done())
        await loading
        await probe(f"behind {backlog:,}", clients, lambda done: done == samples)
        async with vacuum_held_back(database):
            await probe("with vacuum held back", clients, lambda done: done == samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backlog", type=int, default=1_000_000)
    parser.add_argument("--path", choices=PATHS, default="kafka")
    parser.add_argument("--samples", type=int, default=30)
    options = parser.parse_args()
    print(machine())
    with dev_with({"auth": "keys", "models": [MODEL]}) as facts:
        asyncio.run(measure(facts, options.path, options.backlog, options.samples))


if __name__ == "__main__":
    main()
