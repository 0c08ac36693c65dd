"""A table of responses for the Postgres queues, which store no results themselves."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import asyncpg
import orjson
import uvloop

from benchmarks.compare import workload
from benchmarks.compare.sides import Response
from benchmarks.compare.workers import ASK_SECONDS, LOAD_SECONDS

Submit = Callable[[list[dict[str, Any]]], Awaitable[list[int]]]
"""Enqueue bodies in one statement, and return their jobs' ids."""

DESCRIPTION = (
    "It stores no results, so tasks commit theirs to a table in groups before they end, "
    "and a NOTIFY wakes the caller."
)

_GROUP = 1000
"""Bodies in one submit. The workers start on the first group while the rest are sent."""

_CREATE = "CREATE TABLE results (job bigint PRIMARY KEY, response bytea NOT NULL)"
_STORE = """
    WITH stored AS (
        INSERT INTO results SELECT * FROM unnest($1::bigint[], $2::bytea[])
        ON CONFLICT DO NOTHING RETURNING job
    )
    SELECT pg_notify('stored', count(*)::text) FROM stored
"""
_READ = "SELECT job, response FROM results WHERE job = ANY($1::bigint[])"


class Writer:
    """Stores a worker's responses in groups. At most one waits here for each running task."""

    def __init__(self, connection: asyncpg.Connection, linger_seconds: float) -> None:
        self._connection = connection
        self._linger_seconds = linger_seconds
        self._waiting: dict[int, bytes] = {}
        self._has_work = asyncio.Event()
        self._committed = asyncio.Event()

    async def store(self, job: int, response: Response) -> None:
        """Return once it is committed, so that no job is acknowledged without its result."""
        self._waiting[job] = orjson.dumps(response)
        self._has_work.set()
        await self._committed.wait()

    async def run(self) -> None:
        while await self._has_work.wait():
            await asyncio.sleep(self._linger_seconds)
            group, committed = self._waiting, self._committed
            self._waiting, self._committed = {}, asyncio.Event()
            self._has_work.clear()
            await self._connection.execute(_STORE, list(group), list(group.values()))
            committed.set()


class Caller:
    """Submits, and is woken by each group of results."""

    def __init__(
        self, loop: asyncio.Runner, connection: asyncpg.Connection, submit: Submit
    ) -> None:
        self._loop = loop
        self._connection = connection
        self._submit = submit
        self._jobs: list[int] = []
        self._missing = 0
        self._all_stored = asyncio.Event()
        loop.run(connection.execute(_CREATE))
        loop.run(connection.add_listener("stored", self._count))

    def load(self, prompts: list[str]) -> None:
        self._loop.run(self._load(prompts, LOAD_SECONDS))

    def responses(self) -> list[Response]:
        return self._loop.run(self._read())

    def ask(self, prompt: str) -> Response:
        return self._loop.run(self._ask(prompt))

    async def _ask(self, prompt: str) -> Response:
        await self._load([prompt], ASK_SECONDS)
        [response] = await self._read()
        return response

    async def _load(self, prompts: list[str], seconds: float) -> None:
        self._missing = len(prompts)
        self._all_stored.clear()
        async with asyncio.timeout(seconds):
            self._jobs = await submit_all(self._submit, prompts)
            await self._all_stored.wait()

    async def _read(self) -> list[Response]:
        stored = dict(await self._connection.fetch(_READ, self._jobs))
        return [orjson.loads(stored[job]) for job in self._jobs]

    def _count(self, _connection: object, _pid: int, _channel: str, payload: str) -> None:
        self._missing -= int(payload)
        if not self._missing:
            self._all_stored.set()


async def submit_all(submit: Submit, prompts: list[str]) -> list[int]:
    jobs = []
    for start in range(0, len(prompts), _GROUP):
        jobs += await submit([workload.body(prompt) for prompt in prompts[start : start + _GROUP]])
    return jobs


def new_loop() -> asyncio.Runner:
    return asyncio.Runner(loop_factory=uvloop.new_event_loop)


@contextmanager
def connected(loop: asyncio.Runner, url: str) -> Iterator[asyncpg.Connection]:
    connection = loop.run(connect(url))
    try:
        yield connection
    finally:
        loop.run(connection.close(timeout=5))


async def connect(url: str) -> asyncpg.Connection:
    return await asyncpg.connect(url, ssl=False, command_timeout=60)
