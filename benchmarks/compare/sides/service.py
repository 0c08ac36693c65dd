"""The whole service, as `dev` runs it."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvloop

from benchmarks.compare import workload
from benchmarks.compare.posting import post_in_arrays
from benchmarks.compare.sides import Job, Response, Setup
from benchmarks.dev_stack import dev_with
from queue_service import Client
from queue_service.ledger.db.database import Database, open_database
from queue_service.ledger.queue import usage
from queue_service.ledger.requests import statuses
from queue_service.protocol.limits import MAX_ARRAY_ITEMS
from queue_service.settings import PostgresSettings
from queue_service.settings.sources import DEFAULT_TENANT

TITLE = "queue-service"

_ARRAY_SIZES: dict[Job, int] = {"rate": 1000, "tokens": 100}
"""Large arrays cost less, and a small first one reaches the engine sooner."""
_LOOK_SECONDS = 0.05
_STALL_SECONDS = 60
_PAGE = 2000
_ANY_OWED = "SELECT FROM ledger.outbox ORDER BY id DESC LIMIT 1"


def describe(job: Job) -> str:
    size = _ARRAY_SIZES.get(job)
    way = f"arrays of {size:,}, without keys" if size else "the SDK's `run(…)`"
    engine = "one replica"
    if job == "tokens":
        engine = "the `openai` engine, which streams, and learns the slots in the warm-up"
    return f"`dev` with its defaults and {engine}. Submits are {way}. Every write is synced."


def settings_for(engine_url: str | None) -> dict[str, Any]:
    simulated = {"type": "simulated", "args": workload.INSTANT.model_dump()}
    engine = {"type": "openai", "base_url": engine_url} if engine_url else simulated
    return {"models": [{"name": workload.MODEL, "engine": engine}]}


@contextmanager
def start(setup: Setup) -> Iterator["Service"]:
    with dev_with(settings_for(setup.engine), data=setup.folder) as facts, side_of(facts) as side:
        side.array_size = _ARRAY_SIZES.get(setup.job, MAX_ARRAY_ITEMS)
        yield side
        side.wait_until_published()  # Or the next trial on this ledger would have that to do.


@contextmanager
def side_of(facts: dict[str, Any], look_seconds: float = _LOOK_SECONDS) -> Iterator["Service"]:
    opening = open_database(PostgresSettings.model_validate({"url": facts["postgres"]}))
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner, Client(facts["url"]) as sdk:
        database = runner.run(opening.__aenter__())
        try:
            yield Service(facts["url"], sdk, database, runner, look_seconds)
        finally:
            runner.run(opening.__aexit__(None, None, None))


class Service:
    def __init__(
        self, url: str, sdk: Client, database: Database, runner: asyncio.Runner, look_seconds: float
    ) -> None:
        self.array_size = MAX_ARRAY_ITEMS
        self._look_seconds = look_seconds
        self._url = url
        self._sdk = sdk
        self._database = database
        self._runner = runner
        self._ids: list[str] = []

    def load(self, prompts: list[str]) -> None:
        self._runner.run(self._load(prompts))

    def responses(self) -> list[Response]:
        return self._runner.run(stored_responses(self._database, self._ids))

    def ask(self, prompt: str) -> Response:
        return self._sdk.run(prompt, timeout=_STALL_SECONDS).response or {}

    def wait_until_published(self) -> None:
        """Until `qs.results` has a record of every result."""
        while self._runner.run(self._database.fetch(_ANY_OWED)):
            time.sleep(self._look_seconds)

    async def _load(self, prompts: list[str]) -> None:
        goal = await succeeded(self._database) + len(prompts)
        bodies = [workload.body(prompt) for prompt in prompts]
        self._ids = await post_in_arrays(self._url, bodies, callers=1, size=self.array_size)
        await until_succeeded(self._database, goal, self._look_seconds)


async def succeeded(database: Database) -> int:
    return sum(total.succeeded for total in await usage.totals(database))


async def until_succeeded(
    database: Database, goal: int, look_seconds: float = _LOOK_SECONDS
) -> None:
    reached, reached_at = -1, 0.0
    while (count := await succeeded(database)) < goal:
        if count > reached:
            reached, reached_at = count, time.monotonic()
        elif time.monotonic() > reached_at + _STALL_SECONDS:
            raise SystemExit(f"{goal - count} requests have not succeeded.")
        await asyncio.sleep(look_seconds)


async def stored_responses(database: Database, ids: list[str]) -> list[Response]:
    known: dict[str, statuses.KnownRequest] = {}
    for at in range(0, len(ids), _PAGE):
        known |= await statuses.known(database, DEFAULT_TENANT, ids[at : at + _PAGE])
    return [(known[request_id].status or {})["response"] for request_id in ids]
