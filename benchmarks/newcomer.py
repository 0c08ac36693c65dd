"""How long a single request waits beside another's backlog, on the whole service.

One tenant writes the backlog as fast as it can, to Kafka or in arrays. Single requests for one
token come from a second tenant and from the first: on the idle service, while intake is taking the
backlog in, once it is all queued, and with vacuum held back.

With `--prompt-bytes`, the backlog is of large prompts for another model, and only intake is timed.
"""

import argparse
import asyncio
import itertools
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path

import httpx
import orjson

from benchmarks.dev_stack import dev_with
from benchmarks.ledger_load import vacuum_held_back
from benchmarks.release import export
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
_OTHER_MODEL = MODEL | {"name": "other"}
_ARRAY_POSTERS, _SINGLE_POSTERS = 4, 32
_ARRAY_BYTES = 15 << 20
_ADMITTED = f"SELECT coalesce(sum(admitted), 0) FROM {counters.COUNTED} WHERE model = $1"

Groups = Iterator[list[bytes]]


def groups(count: int, prompt_bytes: int) -> Groups:
    """The backlog's envelopes, in groups that each fit in an array."""
    words = [random.randbytes(3).hex() for _ in range(20_000)]
    text = " ".join(random.choices(words, k=prompt_bytes // 7))
    model = {"model": _OTHER_MODEL["name"]} if prompt_bytes else {}
    size = max(min(MAX_ARRAY_ITEMS, _ARRAY_BYTES // (prompt_bytes + 100)), 1)
    for start in range(0, count, size):
        rows = range(start, min(start + size, count))
        yield [orjson.dumps({"prompt": f"Describe row {row}.{text}"} | model) for row in rows]


async def write_to_kafka(facts: dict[str, str], unsent: Groups) -> None:
    kafka = KafkaSettings(bootstrap_servers=facts["kafka"])
    writer = Writer(kafka)
    try:
        for group in unsent:
            await writer.write([Record(kafka.requests_topic, value[:64], value) for value in group])
    finally:
        await writer.close()


async def post_arrays(facts: dict[str, str], unsent: Groups) -> None:
    await _post(facts, (b"[%b]" % b",".join(group) for group in unsent), _ARRAY_POSTERS)


async def post_singles(facts: dict[str, str], unsent: Groups) -> None:
    await _post(facts, itertools.chain.from_iterable(unsent), _SINGLE_POSTERS)


async def _post(facts: dict[str, str], bodies: Iterator[bytes], posters: int) -> None:
    headers = {"Authorization": f"Bearer {facts['key']}"}
    async with httpx.AsyncClient(headers=headers, timeout=60, trust_env=False) as http:

        async def post() -> None:
            for body in bodies:
                (await http.post(f"{facts['url']}/v1/requests", content=body)).raise_for_status()

        await asyncio.gather(*(post() for _ in range(posters)))


PATHS = {"kafka": write_to_kafka, "arrays": post_arrays, "singles": post_singles}


async def load(database: Database, facts: dict[str, str], options: argparse.Namespace) -> None:
    """Return once the backlog is admitted. Some more is written, since the engine is at work."""
    count = options.backlog + (0 if options.prompt_bytes else options.backlog // 20)
    unsent = groups(count, options.prompt_bytes)
    await asyncio.to_thread(asyncio.run, PATHS[options.path](facts, unsent))
    model = (_OTHER_MODEL if options.prompt_bytes else MODEL)["name"]
    async with asyncio.timeout(900):
        while (await database.fetch(_ADMITTED, model))[0][0] < count:  # noqa: ASYNC110
            await asyncio.sleep(0.5)


async def probe(
    phase: str, clients: dict[str, AsyncClient], is_over: Callable[[int], bool]
) -> None:
    found: dict[str, list[Status]] = {who: [] for who in clients}
    totals: dict[str, list[float]] = {who: [] for who in clients}
    for _ in itertools.takewhile(lambda done: not is_over(done), itertools.count()):
        for who, client in clients.items():
            began = time.perf_counter()
            handle = await client.submit("Why is the sky blue?", max_tokens=1)
            found[who].append(await handle.result(timeout=600))
            totals[who].append(1000 * (time.perf_counter() - began))
            await asyncio.sleep(0.1)
    for who, statuses in found.items():
        claimed = spread([_ms(s.created_at, s.started_at) for s in statuses], ",.0f")
        ended = spread([_ms(s.created_at, s.finished_at) for s in statuses], ",.0f")
        figures = f"claimed {claimed} ms, ended {ended} ms, in all {spread(totals[who], ',.0f')} ms"
        print(f"{phase}, {who}, {len(statuses)} requests: {figures}")


def _ms(start: datetime | None, end: datetime | None) -> float:
    if start is None or end is None:
        raise SystemExit("A status lacks its times.")
    return 1000 * (end - start).total_seconds()


async def measure(facts: dict[str, str], options: argparse.Namespace) -> None:
    backlog, samples = options.backlog, options.samples
    async with (
        open_database(PostgresSettings.model_validate({"url": facts["postgres"]})) as database,
        AsyncClient(facts["url"], (await keys.create(database, "second"))[0]) as second,
        AsyncClient(facts["url"], (await keys.create(database, "default"))[0]) as first,
    ):
        clients = {"a second tenant": second, "the backlog's tenant": first}
        await probe("idle", clients, lambda done: done == samples)
        key, _ = await keys.create(database, "default")
        if options.prompt_bytes:
            await first.pause(model=str(_OTHER_MODEL["name"]))
        began = time.perf_counter()
        loading = asyncio.create_task(load(database, facts | {"key": key}, options))
        await probe("during intake", clients, lambda _: loading.done())
        await loading
        print(f"intake took {time.perf_counter() - began:.1f} s")
        if options.prompt_bytes:
            return
        await probe(f"behind {backlog:,}", clients, lambda done: done == samples)
        async with vacuum_held_back(database):
            await probe("with vacuum held back", clients, lambda done: done == samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backlog", type=int, default=1_000_000)
    parser.add_argument("--path", choices=PATHS, default="kafka")
    parser.add_argument("--samples", type=int, default=30)
    parser.add_argument("--prompt-bytes", type=int, default=0)
    parser.add_argument("--release", help="measure this commit instead of the checkout")
    options = parser.parse_args()
    print(machine())
    models = [MODEL, _OTHER_MODEL] if options.prompt_bytes else [MODEL]
    settings = {"auth": "keys", "models": models, "default_model": MODEL["name"]}
    with tempfile.TemporaryDirectory() as folder:
        env = export(options.release, Path(folder)) if options.release else {}
        with dev_with(settings, env=env) as facts:
            asyncio.run(measure(facts, options))


if __name__ == "__main__":
    main()
