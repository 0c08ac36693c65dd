"""Give a data folder a long history and a long backlog.

python -m benchmarks.compare.ageing --requests N --data FOLDER

It gets that many requests that have ended, and as many more of another tenant that are queued for
the same model. That tenant is paused, or its work would be timed with the trial's.
"""

import argparse
import time
from pathlib import Path

import uvloop

from benchmarks.compare import workload
from benchmarks.compare.options import hand_in, parse_options
from benchmarks.compare.sides import Setup, ledger
from benchmarks.ledger_load import ledger_at, running_postgres
from queue_service.ledger.queue import pauses

_TENANT = "waiting"
_STEP = 50_000


def add_history(data: Path, requests: int, prompts: list[str]) -> None:
    with ledger.start(Setup("rate", data, None)) as side:
        for done in range(0, requests, _STEP):
            side.load(prompts[: requests - done])


async def add_backlog(url: str, requests: int, prompts: list[str]) -> int:
    """Return the ledger's size in bytes."""
    async with ledger_at(url) as database:
        await pauses.pause(database, pauses.Scope(_TENANT), by_admin=True)
        for done in range(0, requests, _STEP):
            await ledger.admit(database, _TENANT, prompts[: requests - done])
        # As autovacuum and the checkpointer would have by now, in a ledger that had grown slowly.
        async with database.session() as connection:
            for statement in ("SET statement_timeout = 0", "VACUUM ANALYZE", "CHECKPOINT"):
                await connection.execute(statement)
            return int(await connection.fetchval("SELECT pg_database_size(current_database())"))


def main() -> None:
    options = parse_options(argparse.ArgumentParser(description=__doc__))
    started = time.monotonic()
    prompts = workload.prompts(min(options.requests, _STEP), options.seed)
    add_history(options.data, options.requests, prompts)
    with running_postgres(options.data) as url:
        size = uvloop.run(add_backlog(url, options.requests, prompts))
    seconds = time.monotonic() - started
    hand_in({"requests": options.requests, "bytes": size, "seconds": seconds}, options.out)


if __name__ == "__main__":
    main()
