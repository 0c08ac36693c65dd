"""Accepted submits a second by each way in, beside raw aiokafka on the same broker.

python -m benchmarks.compare.submits --requests N

Kafka, Postgres and one API process run, and no workers: on a small machine, intake would otherwise
take from one side the cores that the other has to itself.
"""

import argparse
import asyncio
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import orjson
import uvloop
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition

from benchmarks.compare import workload
from benchmarks.compare.options import hand_in, parse_options
from benchmarks.compare.posting import post_in_arrays, post_singly
from benchmarks.compare.sides.service import settings_for
from queue_service.kafka import AsyncProducer
from queue_service.protocol import ids
from queue_service.settings import KafkaSettings, parse_settings
from queue_service.tools.local import ports
from queue_service.tools.local.children import children_of
from queue_service.tools.local.components import Components
from queue_service.tools.local.folder import DataFolder

Envelopes = list[dict[str, Any]]

_SINGLE_CALLERS = 64
_ARRAY_CALLERS = 4
_PRODUCER_CALLERS = 256
_RAW = {"acks": "all", "max_batch_size": 1 << 20, "max_request_size": 8 << 20, "linger_ms": 5}


class Target(NamedTuple):
    url: str
    kafka: KafkaSettings


class Way(NamedTuple):
    title: str
    settings: str
    submit: Callable[[Target, Envelopes], Awaitable[object]]
    share: float = 1
    """Of the requests, so that a slow way takes no longer than the others."""
    is_peer: bool = False


async def _raw(target: Target, envelopes: Envelopes, *, keyed: bool) -> None:
    topic = target.kafka.requests_topic
    async with AIOKafkaProducer(
        bootstrap_servers=target.kafka.bootstrap_servers, **_RAW
    ) as producer:
        acks = [
            await producer.send(topic, orjson.dumps(e), ids.fresh().encode() if keyed else None)
            for e in envelopes
        ]
        await asyncio.gather(*acks)


async def _by_producer(target: Target, envelopes: Envelopes) -> None:
    unsent, kafka = iter(envelopes), target.kafka

    async def call(producer: AsyncProducer) -> None:
        for envelope in unsent:
            await producer.submit(envelope)

    async with AsyncProducer(kafka.bootstrap_servers, topic_prefix=kafka.topic_prefix) as producer:
        await asyncio.gather(*(call(producer) for _ in range(_PRODUCER_CALLERS)))


def _keyed(envelopes: Envelopes) -> Envelopes:
    prefix = uuid4().hex
    return [e | {"idempotency_key": f"{prefix}{place}"} for place, e in enumerate(envelopes)]


WAYS = {
    "raw": Way(
        "Raw aiokafka, keyed by id as ours are",
        "One producer with `acks=all`, batches of 1 MiB, `linger_ms=5` and a `send` a record.",
        lambda target, envelopes: _raw(target, envelopes, keyed=True),
        is_peer=True,
    ),
    "raw_keyless": Way(
        "Raw aiokafka, with no keys",
        "The same.",
        lambda target, envelopes: _raw(target, envelopes, keyed=False),
        is_peer=True,
    ),
    "arrays": Way(
        "REST, arrays",
        f"Arrays of 1,000 on {_ARRAY_CALLERS} connections to one API process.",
        lambda target, envelopes: post_in_arrays(target.url, envelopes, _ARRAY_CALLERS),
    ),
    "keyed_arrays": Way(
        "REST, arrays with idempotency keys",
        "The same. Each array's keys are also looked up and reserved in the ledger.",
        lambda target, envelopes: post_in_arrays(target.url, _keyed(envelopes), _ARRAY_CALLERS),
    ),
    "single": Way(
        "REST, single",
        f"{_SINGLE_CALLERS} connections to one API process.",
        lambda target, envelopes: post_singly(target.url, envelopes, _SINGLE_CALLERS),
        share=0.15,
    ),
    "keyed_single": Way(
        "REST, single with idempotency keys",
        "The same. Each key is also looked up and reserved in the ledger, as for the SDK.",
        lambda target, envelopes: post_singly(target.url, _keyed(envelopes), _SINGLE_CALLERS),
        share=0.15,
    ),
    "producer": Way(
        "Straight to Kafka",
        f"One `AsyncProducer` of the SDK, with {_PRODUCER_CALLERS:,} submits at a time.",
        _by_producer,
        share=0.4,
    ),
}


@contextmanager
def open_target(data: Path) -> Iterator[Target]:
    # Topics of its own, so that no later trial in this folder has to admit what is left on them.
    kafka = {"topic_prefix": f"target{uuid4().hex[:8]}"}
    settings = parse_settings(settings_for(None) | {"auth": "none", "kafka": kafka})
    with children_of(DataFolder(data)) as children:
        parts = Components(children, settings, ports.free_port())
        try:
            asyncio.run(parts.start_storage())
            asyncio.run(parts.api.start())
            servers = {"bootstrap_servers": parts.kafka.servers}
            yield Target(parts.api.url, KafkaSettings.model_validate(kafka | servers))
        finally:
            parts.stop(hurried=lambda: True)


async def measure(target: Target, way: Way, envelopes: Envelopes) -> dict[str, Any]:
    envelopes = envelopes[: int(len(envelopes) * way.share)]
    await way.submit(target, envelopes[: len(envelopes) // 10])
    before, started = await _records(target.kafka), time.perf_counter()
    await way.submit(target, envelopes)
    seconds = time.perf_counter() - started
    if (written := await _records(target.kafka) - before) != len(envelopes):
        raise SystemExit(f"{way.title}: Kafka has {written} of {len(envelopes)} records.")
    about = {"title": way.title, "settings": way.settings, "is_peer": way.is_peer}
    return about | {"requests": written, "seconds": seconds}


async def _records(kafka: KafkaSettings) -> int:
    topics = (kafka.requests_topic, *kafka.api_topics)
    partitions = [TopicPartition(t, index) for t in topics for index in range(kafka.partitions)]
    async with AIOKafkaConsumer(bootstrap_servers=kafka.bootstrap_servers) as consumer:
        return int(sum((await consumer.end_offsets(partitions)).values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    options = parse_options(parser)
    envelopes = [workload.body(p) for p in workload.prompts(options.requests, options.seed)]
    with (
        tempfile.TemporaryDirectory() as folder,
        open_target(options.data or Path(folder)) as target,
    ):
        uvloop.run(_raw(target, envelopes, keyed=True))  # The broker's warm-up.
        names = options.ways if options.seed % 2 else reversed(options.ways)
        figures = {name: uvloop.run(measure(target, WAYS[name], envelopes)) for name in names}
    hand_in(figures, options.out)


if __name__ == "__main__":
    main()
