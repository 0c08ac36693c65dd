"""Procrastinate, on a Postgres like ours. As a program, this is one of its workers."""

import asyncio
import json
import logging
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from importlib.metadata import version
from typing import Any, NamedTuple

import orjson
import procrastinate
import psycopg
import uvloop
from psycopg_pool import AsyncConnectionPool

from benchmarks.compare import result_table, workers, workload
from benchmarks.compare.sides import Job, Setup, Side
from benchmarks.ledger_load import running_postgres

TITLE = "Procrastinate"
_TASK = "answer"
_SESSION = (
    "SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_sort = off;"
    "SET jit = off; SET plan_cache_mode = force_generic_plan"
)
"""These keep its fetch on an index while the statistics lag behind a burst, and double its rate."""


class Tuning(NamedTuple):
    processes: int
    loops: int
    """Workers in each process. One fetches a job at a time, and waits for each commit."""
    concurrency: int
    linger_seconds: float
    listens: bool
    """It sends a notice for each new job, and only an idle worker gains by hearing it."""


TUNING = {
    "rate": Tuning(processes=2, loops=4, concurrency=100, linger_seconds=0.02, listens=False),
    "delay": Tuning(processes=1, loops=1, concurrency=10, linger_seconds=0, listens=True),
}


def describe(job: Job) -> str:
    tuning = TUNING[job]
    return (
        f"Procrastinate {version('procrastinate')} on uvloop: {tuning.processes * tuning.loops} "
        f"worker(s) in {tuning.processes} process(es), concurrency {tuning.concurrency}, LISTEN "
        f"{'on' if tuning.listens else 'off'}, batch defers, and an autocommit pool whose planner "
        f"is held to index scans. {result_table.DESCRIPTION}"
    )


@contextmanager
def start(setup: Setup) -> Iterator[Side]:
    tuning = TUNING[setup.job]
    with (
        running_postgres() as url,
        result_table.new_loop() as loop,
        result_table.connected(loop, url) as connection,
    ):
        stack = AsyncExitStack()
        app = loop.run(stack.enter_async_context(_opened(url, 1)))
        deferrer = app.configure_task(_TASK)

        async def submit(bodies: list[dict[str, Any]]) -> list[int]:
            return await deferrer.batch_defer_async(*({"body": body} for body in bodies))

        try:
            loop.run(app.schema_manager.apply_schema_async())
            caller = result_table.Caller(loop, connection, submit)
            with workers.running(__name__, tuning.processes, url, json.dumps(tuning)):
                yield caller
        finally:
            loop.run(stack.aclose())


@asynccontextmanager
async def _opened(url: str, connections: int) -> AsyncIterator[procrastinate.App]:
    """Its own pool would add a check, a BEGIN and a COMMIT to each statement."""
    connector = procrastinate.PsycopgConnector(json_dumps=orjson.dumps, json_loads=orjson.loads)
    app = procrastinate.App(connector=connector)
    pool = AsyncConnectionPool(url, min_size=connections, configure=_configure, open=False)
    async with pool, app.open_async(pool):
        yield app


async def _configure(connection: psycopg.AsyncConnection[Any]) -> None:
    await connection.set_autocommit(True)
    await connection.execute(_SESSION)


async def _work(url: str, tuning: Tuning) -> None:
    writer = result_table.Writer(await result_table.connect(url), tuning.linger_seconds)
    async with _opened(url, 2 * tuning.loops) as app, asyncio.TaskGroup() as tasks:

        @app.task(name=_TASK, pass_context=True)
        async def answer(context: procrastinate.JobContext, body: dict[str, Any]) -> None:
            await writer.store(context.job.id, workload.answer(body))

        tasks.create_task(writer.run())
        for _ in range(tuning.loops):
            worker = app.run_worker_async(
                concurrency=tuning.concurrency,
                listen_notify=tuning.listens,
                fetch_job_polling_interval=0.5 if tuning.listens else 0.02,
                install_signal_handlers=False,
            )
            tasks.create_task(worker)
        workers.announce()


if __name__ == "__main__":
    logging.getLogger("procrastinate").setLevel(logging.ERROR)  # It warns of an app in __main__.
    uvloop.run(_work(sys.argv[1], Tuning(*json.loads(sys.argv[2]))))
