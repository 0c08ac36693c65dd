"""The service as `dev` runs it, with a pool for each engine, and the ways to give it work."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import aiohttp
import orjson
import uvloop
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from benchmarks.dev_stack import dev_with, wait_until_ready
from benchmarks.scheduling.engines import Engines
from benchmarks.scheduling.runs import Answer, as_they_arrive, measure
from benchmarks.scheduling.workloads import MODEL, Item
from queue_service import AsyncClient, Status
from queue_service.protocol.bodies import COMPLETIONS

WAYS = ("batch", "topic", "map")
_START_SECONDS = 120
_POLL_SECONDS = 0.1
_TOPIC, _RESULTS = "questions", "answers"
_FIELDS = {name: "{{ value." + name + " }}" for name in ("prompt", "max_tokens", "ignore_eos")}
_SOURCE = {
    "topic": _TOPIC,
    "results_topic": _RESULTS,
    "start": "earliest",
    "template": {"url": COMPLETIONS, "body": _FIELDS},
}


class Service:
    """Each public method is a `Send`."""

    def __init__(self, facts: dict[str, Any]) -> None:
        self._url, self._kafka = facts["url"], facts["kafka"]

    async def map(self, items: list[Item], **fields: Any) -> list[Answer]:
        async with AsyncClient(self._url) as client:
            statuses = client.map(map(_envelope, items), progress=False, **fields)
            return [_answer(status) async for status in statuses]

    async def singles(self, items: list[Item], **fields: Any) -> list[Answer]:
        """Submit each item when it arrives, and read the results after the last."""
        async with AsyncClient(self._url) as client:
            submits = [
                asyncio.create_task(client.submit(_envelope(item), **fields))
                async for item in as_they_arrive(items)
            ]
            return [_answer(await handle.wait()) for handle in await asyncio.gather(*submits)]

    async def batch(self, items: list[Item]) -> list[Answer]:
        lines = (_envelope(item) | {"custom_id": str(at)} for at, item in enumerate(items))
        form = aiohttp.FormData({"purpose": "batch"})
        form.add_field("file", b"\n".join(map(orjson.dumps, lines)), filename="job.jsonl")
        async with aiohttp.ClientSession(self._url, raise_for_status=True) as http:
            file = await (await http.post("/v1/files", data=form)).json()
            asked = {"input_file_id": file["id"], "endpoint": COMPLETIONS}
            batch = await (await http.post("/v1/batches", json=asked)).json()
            while batch["status"] in ("validating", "in_progress", "finalizing"):
                await asyncio.sleep(_POLL_SECONDS)
                batch = await (await http.get(f"/v1/batches/{batch['id']}")).json()
            if batch["status"] != "completed" or batch["request_counts"]["failed"]:
                raise SystemExit(f"The batch did not succeed: {batch}")
            ended = time.time()
            output = await (await http.get(f"/v1/files/{batch['output_file_id']}/content")).read()
        rows = sorted(map(orjson.loads, output.splitlines()), key=lambda row: int(row["custom_id"]))
        return [Answer(row["response"]["body"]["choices"][0]["text"], ended) for row in rows]

    async def topic(self, items: list[Item]) -> list[Answer]:
        """It reads the results from the beginning, so call it once."""
        answers: dict[int, Answer] = {}
        servers = {"bootstrap_servers": self._kafka}
        async with (
            AIOKafkaProducer(acks="all", max_batch_size=1 << 19, **servers) as producer,
            AIOKafkaConsumer(_RESULTS, auto_offset_reset="earliest", **servers) as consumer,
        ):
            for place, item in enumerate(items):
                await producer.send(_TOPIC, orjson.dumps(item.body), key=b"%d" % place)
            await producer.flush()
            while len(answers) < len(items):
                record = await asyncio.wait_for(consumer.getone(), _START_SECONDS)
                answers[int(record.key)] = _answer(Status.model_validate_json(record.value))
        return [answers[place] for place in range(len(items))]


@contextmanager
def start(engines: Engines, warm_up: list[Item], *, source: bool = False) -> Iterator[Service]:
    """Start the service. From `warm_up`, its replicas learn how many requests to keep in flight."""
    pools = [
        {"name": MODEL, "engine": {"type": "openai", "base_url": f"{url}/v1"}}
        for url in engines.urls
    ]
    with dev_with({"models": pools, "sources": [_SOURCE] if source else []}) as facts:
        if source:
            uvloop.run(_create_topics(facts["kafka"]))
        wait_until_ready(facts["url"], len(pools), _START_SECONDS)
        service = Service(facts)
        measure(engines, service.map, warm_up)
        yield service


async def _create_topics(servers: str) -> None:
    admin = AIOKafkaAdminClient(bootstrap_servers=servers)
    try:
        await admin.start()
        await admin.create_topics([NewTopic(name, 4, 1) for name in (_TOPIC, _RESULTS)])
    finally:
        await admin.close()


def _envelope(item: Item) -> dict[str, Any]:
    return {"url": COMPLETIONS, "body": item.body}


def _answer(status: Status) -> Answer:
    if status.status not in ("succeeded", "expired") or not isinstance(
        status.finished_at, datetime
    ):
        raise SystemExit(f"A request did not succeed: {status.error}")
    return Answer(status.text, status.finished_at.timestamp())
