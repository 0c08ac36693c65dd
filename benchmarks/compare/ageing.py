"""Give a data folder a long history and a long backlog.

python -m benchmarks.compare.ageing --requests N --data FOLDER

It gets that many requests that have ended, and as many more of another tenant that are queued for
the same model. That tenant is paused, or its work would be timed with the trial's.
"""

import argparse
import time

import uvloop

from benchmarks.compare import workload
from benchmarks.compare.options import hand_in, parse_options
from benchmarks.compare.sides import ledger
from benchmarks.ledger_load import ledger_at, running_postgres
from queue_service.ledger import pauses

_TENANT = "waiting"
_STEP = 50_000


async def age(url: str, requests: int, seed: int) -> int:
    """Return the ledger's size in bytes."""
    prompts = workload.prompts(min(requests, _STEP), seed)
    async with ledger_at(url) as database:
        await pauses.pause(database, pauses.Scope(_TENANT), by_admin=True)
        for done in range(0, requests, _STEP):
            await ledger.work_through(database, prompts[: requests - done])
            await ledger.forget_deliveries(database)
            await ledger.admit(database, _TENANT, prompts[: requests - done])
        # As autovacuum and the checkpointer would have by now, in a ledger that had grown slowly.
        async with database.session() as connection:
            for statement in ("SET statement_timeout = 0", "VACUUM ANALYZE", "CHECKPOINT"):
                await connection.execute(statement)
            return int(await connection.fetchval("SELECT pg_database_size(current_database())"))


def main() -> None:
    options = parse_options(argparse.ArgumentParser(description=__doc__))
    started = time.monotonic()
    with running_postgres(options.data) as url:
        size = uvloop.run(age(url, options.requests, options.seed))
    seconds = time.monotonic() - started
    hand_in({"requests": options.requests, "bytes": size, "seconds": seconds}, options.out)


if __name__ == "__main__":
    main()
