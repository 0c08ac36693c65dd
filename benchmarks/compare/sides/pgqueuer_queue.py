"""PgQueuer, on a Postgres like ours. As a program, this is one of its workers."""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

import asyncpg
import orjson
import pgqueuer
import uvloop
from pgqueuer.adapters.persistence.qb import QueryBuilderEnvironment
from pgqueuer.domain.settings import DBSettings, Durability

from benchmarks.compare import result_table, workers, workload
from benchmarks.compare.sides import Job, Setup, Side
from benchmarks.ledger_load import running_postgres

TITLE = "PgQueuer"
_ENTRYPOINT = "answer"


class Tuning(NamedTuple):
    processes: int
    batch_size: int
    plan_cache_mode: str
    """A plan that was cached while the queue was short may not suit a long one."""


TUNING = {
    "rate": Tuning(processes=2, batch_size=500, plan_cache_mode="force_custom_plan"),
    "delay": Tuning(processes=1, batch_size=10, plan_cache_mode="auto"),
}


def describe(job: Job) -> str:
    return f"{settings(TUNING[job])} {result_table.DESCRIPTION}"


def settings(tuning: Tuning) -> str:
    return (
        f"PgQueuer {version('pgqueuer')} on asyncpg and uvloop: {tuning.processes} worker "
        f"process(es), batches of {tuning.batch_size}, bulk enqueues, `balanced` durability, "
        f"`plan_cache_mode={tuning.plan_cache_mode}` and no statistics."
    )


@contextmanager
def start(setup: Setup) -> Iterator[Side]:
    tuning = TUNING[setup.job]
    with installed() as (url, loop, connection):
        caller = result_table.Caller(loop, connection, submitter(connection))
        with workers.running(__name__, tuning.processes, url, json.dumps(tuning)):
            yield caller


@contextmanager
def installed() -> Iterator[tuple[str, asyncio.Runner, asyncpg.Connection]]:
    """`balanced` is its fastest schema that loses no job when Postgres crashes."""
    schema = QueryBuilderEnvironment(settings=DBSettings(durability=Durability.balanced))
    with (
        running_postgres() as url,
        result_table.new_loop() as loop,
        result_table.connected(loop, url) as connection,
    ):
        loop.run(pgqueuer.Queries(pgqueuer.AsyncpgDriver(connection), qbe=schema).install())
        yield url, loop, connection


def submitter(connection: asyncpg.Connection) -> result_table.Submit:
    return partial(_submit, pgqueuer.Queries.from_asyncpg_connection(connection))


async def _submit(queries: pgqueuer.Queries, bodies: list[dict[str, Any]]) -> list[int]:
    payloads = [orjson.dumps(body) for body in bodies]
    return await queries.enqueue([_ENTRYPOINT] * len(bodies), payloads, [0] * len(bodies))


async def serve(url: str, tuning: Tuning, task: Callable[[pgqueuer.Job], Awaitable[None]]) -> None:
    session = {"plan_cache_mode": tuning.plan_cache_mode}
    connection = await asyncpg.connect(url, ssl=False, server_settings=session)
    manager = pgqueuer.QueueManager(pgqueuer.Queries.from_asyncpg_connection(connection))
    manager.entrypoint(_ENTRYPOINT)(task)
    workers.announce()
    await manager.run(batch_size=tuning.batch_size, log_aggregation_interval=timedelta(0))


async def _work(url: str, tuning: Tuning) -> None:
    writer = result_table.Writer(await result_table.connect(url), linger_seconds=0)

    async def answer(job: pgqueuer.Job) -> None:
        await writer.store(job.id, workload.answer(orjson.loads(job.payload)))

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(writer.run())
        tasks.create_task(serve(url, tuning, answer))


if __name__ == "__main__":
    uvloop.run(_work(sys.argv[1], Tuning(*json.loads(sys.argv[2]))))
