"""Readings of a running `dev`: each part's CPU time and memory, and what Postgres has done."""

import asyncio
import contextlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import asyncpg
import psutil

from benchmarks.ledger_load import running_postgres

_STATEMENTS = """
    SELECT query, calls, total_plan_time AS plan_ms, total_exec_time AS run_ms, wal_bytes::bigint
    FROM pg_stat_statements WHERE toplevel AND query NOT LIKE '%pg_stat_statements%'
    ORDER BY total_plan_time + total_exec_time DESC
"""


def count_statements_in(data: Path) -> None:
    """Have the folder's Postgres load pg_stat_statements from its next start on."""
    with running_postgres(data) as url:
        asyncio.run(_execute(url, "CREATE EXTENSION IF NOT EXISTS pg_stat_statements"))
    with (data / "postgres" / "data" / "postgresql.auto.conf").open("a") as settings:
        settings.write("shared_preload_libraries = pg_stat_statements\n")
        settings.write("pg_stat_statements.track_planning = on\n")


@dataclass(frozen=True)
class Reading:
    cpu_seconds: Counter[str]
    wal_bytes: int


class Gauges:
    def __init__(self, facts: dict[str, Any], actors: dict[str, int]) -> None:
        self._url = facts["postgres"]
        self._pids = facts["pids"] | actors
        self._actors = set(actors.values())

    def start(self) -> Reading:
        asyncio.run(_execute(self._url, "SELECT pg_stat_statements_reset()"))
        return self.read()

    def read(self) -> Reading:
        [(wal,)] = asyncio.run(_execute(self._url, "SELECT pg_current_wal_lsn() - '0/0'"))
        cpu = Counter[str]()
        for name, process in self._processes():
            with contextlib.suppress(psutil.Error):
                cpu[name] += sum(process.cpu_times()[:4])  # With the children that have ended.
        return Reading(cpu, int(wal))

    def statements(self) -> list[dict[str, Any]]:
        """Since `start`, the costliest first."""
        return [dict(row) for row in asyncio.run(_execute(self._url, _STATEMENTS))]

    def mebibytes(self) -> Counter[str]:
        """Proportional set size, in which a page that processes share counts once in all."""
        sizes = Counter[str]()
        for name, process in self._processes():
            with contextlib.suppress(psutil.Error):
                sizes[name] += process.memory_full_info().pss
        return Counter({name: round(size / 2**20) for name, size in sizes.items()})

    def _processes(self) -> list[tuple[str, psutil.Process]]:
        found = [(name, psutil.Process(pid)) for name, pid in self._pids.items()]
        for name in ("postgres", "ray"):
            children = psutil.Process(self._pids[name]).children(recursive=True)
            found += [(name, child) for child in children if child.pid not in self._actors]
        return found


async def _execute(url: str, statement: str) -> list[Any]:
    connection = await asyncpg.connect(url)
    try:
        return list(await connection.fetch(statement))
    finally:
        await connection.close()
