"""PgQueuer with a task that does nothing and stores nothing. As a program, this is a worker."""

import asyncio
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import asyncpg
import pgqueuer
import uvloop

from benchmarks.compare import result_table, workers, workload
from benchmarks.compare.sides import Job, Response, Setup, Side, pgqueuer_queue
from benchmarks.compare.sides.pgqueuer_queue import Tuning

TITLE = "PgQueuer, empty task and no results"
TUNING = {"rate": Tuning(processes=2, batch_size=500, plan_cache_mode="force_custom_plan")}

_POLL_SECONDS = 0.01
_LAST_JOB = "SELECT max(id) FROM pgqueuer"
"""One step into an index, where a count would read the whole queue."""
_SUCCESSFUL = "SELECT job_id FROM pgqueuer_log WHERE status = 'successful'"


def describe(job: Job) -> str:
    return (
        f"{pgqueuer_queue.settings(TUNING[job])} Each job carries its body, but the task does "
        "nothing and no result is stored: the time ends when every job is acknowledged."
    )


@contextmanager
def start(setup: Setup) -> Iterator[Side]:
    if setup.job != "rate":
        raise SystemExit("This side stores no results, so its only job is `rate`.")
    tuning = TUNING["rate"]
    with (
        pgqueuer_queue.installed() as (url, loop, connection),
        workers.running(__name__, tuning.processes, url, json.dumps(tuning)),
    ):
        yield _Caller(loop, connection)


class _Caller:
    def __init__(self, loop: asyncio.Runner, connection: asyncpg.Connection) -> None:
        self._loop = loop
        self._connection = connection
        self._submit = pgqueuer_queue.submitter(connection)
        self._prompts: list[str] = []
        self._jobs: list[int] = []

    def load(self, prompts: list[str]) -> None:
        self._prompts = prompts
        self._loop.run(self._load())

    def responses(self) -> list[Response]:
        """Computed here, once its log shows that every job succeeded."""
        successful = {job for (job,) in self._loop.run(self._connection.fetch(_SUCCESSFUL))}
        if missing := set(self._jobs) - successful:
            raise SystemExit(f"PgQueuer's log shows no success for {len(missing)} jobs.")
        return [workload.answer(workload.body(prompt)) for prompt in self._prompts]

    def ask(self, prompt: str) -> Response:
        raise SystemExit("This side stores no results, so it has none to return.")

    async def _load(self) -> None:
        async with asyncio.timeout(workers.LOAD_SECONDS):
            self._jobs = await result_table.submit_all(self._submit, self._prompts)
            while await self._connection.fetchval(_LAST_JOB) is not None:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)


async def _do_nothing(job: pgqueuer.Job) -> None:
    pass


if __name__ == "__main__":
    uvloop.run(pgqueuer_queue.serve(sys.argv[1], Tuning(*json.loads(sys.argv[2])), _do_nothing))
