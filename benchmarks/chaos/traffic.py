"""Send the workload at a steady rate, whatever the service does, and note what came back."""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import confluent_kafka
import orjson

from benchmarks.chaos.batches import post_batch
from benchmarks.chaos.client import Client, Reply
from benchmarks.chaos.history import (
    NOT_FOUND,
    History,
    Outcome,
    Sighting,
    Source,
    Submit,
    sighting,
)
from benchmarks.chaos.stack import Stack
from benchmarks.chaos.workload import TENANTS, Call

_TICK_SECONDS = 0.05
# Below the usual limit of 1,024 open files. Calls that come due beyond it are left out.
_MAX_OPEN_CALLS, _MAX_WATCHES = 500, 150
_KEYED_TRIES = 6
_REPEATED_SHARE = 0.05
_WATCHED_SHARE = 0.04
_FLUSH_SECONDS = 60


def kafka_options(stack: Stack) -> dict[str, Any]:
    """For librdkafka, a client that the service does not use. It goes past the relay."""
    quiet = logging.Logger("librdkafka")
    quiet.addHandler(logging.NullHandler())
    servers = {"bootstrap.servers": stack.kafka.servers, "reconnect.backoff.max.ms": 1000}
    return servers | {"logger": quiet, "enable.metrics.push": False}


class Traffic:
    def __init__(self, stack: Stack, client: Client, history: History, seed: int) -> None:
        self.accepted = 0
        """Surges come on top of the rate, and are not counted."""
        self._client = client
        self._history = history
        self._chance = random.Random(seed)
        self._lease = stack.shape.lease
        self._topic = stack.settings.kafka.requests_topic
        # Idempotent, or the producer's own retry would make two requests of a record with no key.
        options = kafka_options(stack) | {"enable.idempotence": True}
        self._producer = confluent_kafka.Producer(options)
        self._tasks = asyncio.TaskGroup()
        self._open_calls = self._watches = 0

    async def run(self, calls: Iterator[Call], rate: float, is_enough: Callable[[], bool]) -> None:
        due = time.monotonic()
        async with self._tasks:
            while not is_enough():
                due = max(due, time.monotonic() - 1)
                while due < time.monotonic():
                    call = next(calls)
                    due += sum(not submit.is_filler for submit, _ in call.items) / rate
                    self._send(call)
                self._producer.poll(0)
                await asyncio.sleep(_TICK_SECONDS)
        deadline = time.monotonic() + _FLUSH_SECONDS
        while self._producer.flush(0) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_TICK_SECONDS)

    def _send(self, call: Call) -> None:
        if call.route != "kafka" and self._open_calls >= _MAX_OPEN_CALLS:
            return
        for submit, _ in call.items:
            submit.sent_at = time.time()
            self._history.submits[submit.name] = submit
        if call.route == "kafka":
            [(submit, envelope)] = call.items
            submit.note("unknown")
            on_delivery = partial(self._on_delivery, submit)
            self._producer.produce(self._topic, orjson.dumps(envelope), on_delivery=on_delivery)
        else:
            self._open_calls += 1
            self._tasks.create_task(self._post(call))

    def _on_delivery(self, submit: Submit, error: object, _message: object) -> None:
        if error is None:
            self._note(submit, "accepted")

    async def _post(self, call: Call) -> None:
        """With keys, a call is repeated until it is answered, and now and then once more."""
        envelopes = [envelope for _, envelope in call.items]
        document = envelopes if call.route == "array" else envelopes[0]
        path = f"/v1/requests?job={call.job}" if call.job else "/v1/requests"
        for _ in range(_KEYED_TRIES if call.is_keyed else 1):
            if call.route == "batch":
                reply = await post_batch(self._client, call)
            else:
                reply = await self._client.call(call.tenant, path, document)
            self._note_reply(call, reply)
            is_answered = reply.status is not None and reply.status < 429
            if not call.is_keyed or (is_answered and self._chance.random() > _REPEATED_SHARE):
                break
            await asyncio.sleep(self._lease / 10)
        self._open_calls -= 1

    def _note_reply(self, call: Call, reply: Reply) -> None:
        if call.route == "batch" and reply.status == 200:
            for submit, _ in call.items:
                self._note(submit, "accepted")
            return
        if reply.status != 202:
            # The API says of its 503 that the submit may have gone through.
            is_open = reply.was_sent and (reply.status is None or reply.status >= 500)
            for submit, _ in call.items:
                self._note(submit, "unknown" if is_open else "refused", reply.status)
            return
        statuses = reply.document["data"] if call.route == "array" else [reply.document]
        for (submit, _), status in zip(call.items, statuses, strict=True):
            if "id" not in status:
                self._note(submit, "refused", 400)
                continue
            self._note(submit, "accepted", 202)
            self._history.sightings.append(sighting("submit", status, time.time()))
            is_wanted = submit.is_long or self._chance.random() < _WATCHED_SHARE
            if is_wanted and self._watches < _MAX_WATCHES:
                self._watches += 1
                self._tasks.create_task(self._watch(submit, status["id"]))

    def _note(self, submit: Submit, outcome: Outcome, http_status: int | None = None) -> None:
        is_new = outcome == "accepted" and submit.outcome != "accepted"
        self.accepted += is_new and not submit.is_filler
        submit.note(outcome, http_status)

    async def _watch(self, submit: Submit, request_id: str) -> None:
        """Right after the 202, then waiting for the end, as another tenant, and again later."""
        stranger = next(tenant for tenant in TENANTS if tenant != submit.tenant)
        await self._poll("poll", submit.tenant, submit, request_id)
        await self._poll("poll", submit.tenant, submit, request_id, wait=self._lease / 2)
        if self._chance.random() < 0.25:
            await self._poll("stranger", stranger, submit, request_id)
        await asyncio.sleep(self._lease)
        await self._poll("poll", submit.tenant, submit, request_id)
        self._watches -= 1

    async def _poll(
        self, source: Source, tenant: str, submit: Submit, request_id: str, wait: float = 0
    ) -> None:
        asked_at = time.time()
        reply = await self._client.call(tenant, f"/v1/requests/{request_id}?wait={wait}")
        if reply.status == 200:
            seen = sighting(source, reply.document, time.time())
            # A pending status has no custom_id yet.
            seen = seen._replace(name=submit.name, at=seen.at if seen.end else asked_at)
            self._history.sightings.append(seen)
        elif reply.status == 404:
            missed = Sighting(source, submit.name, request_id, NOT_FOUND, asked_at)
            self._history.sightings.append(missed)
        elif reply.status not in (None, 429, 503):
            self._history.bad_polls.append(reply.status)
