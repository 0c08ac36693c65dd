"""A large CSV through `queue-service run`, killed twice, and an uninterrupted tenth of it.

The first SIGKILL takes the command and the `batches` actor while lines are being admitted. The
second takes the command and the whole stack when half of the rows are done. Exits non-zero unless
every row is there once, in order and right, the rate holds, and no memory follows the job's size.
"""

import argparse
import asyncio
import contextlib
import csv
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import asyncpg
import psutil
import yaml

from benchmarks.dev_stack import dev_in
from benchmarks.peaks import METHOD, SHARED_BUFFERS, Peaks
from benchmarks.report import machine
from queue_service.engines.simulated.model import expected_text
from queue_service.settings.engines import SimulatedArgs

ENGINE = {
    "slots": 256,
    "token_seconds": 0,
    "min_output_tokens": 2,
    "max_output_tokens": 4,
    "cache_tokens": 10_000,
}
PROMPT = "Classify this ticket: {}"
RATE_GOAL = 0.9
MEMORY_GOAL = 1.2
PAUSE_SECONDS = 1
RECOVERY_SECONDS = 120
"""A pause with no row ending is left out of the rates only if it starts this soon after a kill."""

_PROGRESS = """
SELECT (SELECT coalesce(max(seq), 0) FROM ledger.requests) AS admitted,
       (SELECT coalesce(sum(completed), 0) FROM ledger.tallies) AS done,
       (SELECT bool_and(is_loaded) FROM ledger.batches) AS is_loaded
"""


def ticket(number: int) -> str:
    return f"Order {number * 7919 % 1_000_003}, no. {number}, came late"


class Trial:
    def __init__(self, folder: Path, rows: int) -> None:
        self.rows = rows
        self.peaks = Peaks(folder)
        self.kills: list[float] = []
        self.finishes: list[float] = []
        self.misses: list[str] = []
        self._folder = folder
        self._facts: dict[str, Any] = {}
        model = {"name": "chat", "engine": {"type": "simulated", "args": ENGINE}}
        (folder / "settings.yaml").write_text(yaml.safe_dump({"models": [model]}))
        (folder / "t.yaml").write_text(yaml.safe_dump({"prompt": PROMPT.format("{{ text }}")}))
        with (folder / "in.csv").open("w", newline="") as file:
            csv.writer(file).writerow(["id", "text"])
            csv.writer(file).writerows((number, ticket(number)) for number in range(rows))

    async def run(self, *, killed: bool) -> None:
        if killed:
            with self._stack():
                await self._run_until("admitted", self.rows // 10)
                os.kill(self.peaks.actors()["batches"], signal.SIGKILL)
                if (await self._ask(_PROGRESS))[0]["is_loaded"]:
                    self.misses.append("The first kill came after admission. Give more --rows.")
                await self._run_until("done", self.rows // 2)
                _kill_family(self._facts["pids"]["dev"])
            (self._folder / "data" / "dev.json").unlink()
        with self._stack():
            await self._run_until("done", None)
            await self._check_ledger()
        self._check_output()

    @contextlib.contextmanager
    def _stack(self) -> Iterator[None]:
        config = f"--config={self._folder / 'settings.yaml'}"
        with dev_in(self._folder / "data", config) as self._facts, self.peaks.watching(self._facts):
            yield

    async def _run_until(self, figure: str, count: int | None) -> None:
        """Run the command, and kill it once the ledger has that count."""
        arguments = [sys.executable, "-P", "-m", "queue_service", "run", "in.csv", "-o", "out.csv"]
        arguments += ["--template=t.yaml", "--id-column=id", f"--url={self._facts['url']}"]
        async with contextlib.AsyncExitStack() as stack:
            ledger = await asyncpg.connect(self._facts["postgres"])
            stack.push_async_callback(ledger.close)
            command = stack.enter_context(subprocess.Popen(arguments, cwd=self._folder))  # noqa: ASYNC220
            stack.callback(command.kill)
            while command.poll() is None:
                self.peaks.sample(command.pid)
                now = count and await ledger.fetchrow(_PROGRESS)
                if now and now[figure] >= count and "batches" in self.peaks.actors():
                    self.kills.append(time.time())
                    print(f"SIGKILL at {now['admitted']:,} admitted and {now['done']:,} done")
                    return
                await asyncio.sleep(0.05 if figure == "admitted" else 0.5)
        if count or command.returncode:
            raise SystemExit(f"The command ended too early, with status {command.returncode}.")

    async def _ask(self, statement: str) -> list[Any]:
        ledger = await asyncpg.connect(self._facts["postgres"])
        try:
            return list(await ledger.fetch(statement))
        finally:
            await ledger.close()

    async def _check_ledger(self) -> None:
        [counts] = await self._ask(
            "SELECT count(*), count(DISTINCT custom_id) FROM ledger.requests"
        )
        times = await self._ask(
            "SELECT date_part('epoch', finished_at) FROM ledger.results"
            " WHERE status = 'succeeded' ORDER BY finished_at"
        )
        self.finishes = [at for (at,) in times]
        found = f"{counts[0]:,} requests, {counts[1]:,} ids, {len(times):,} successes"
        print(f"{self.rows:,} rows. The ledger has {found}.")
        if {*counts, len(times)} != {self.rows}:
            self.misses.append(f"The ledger has {found} for {self.rows:,} rows.")

    def _check_output(self) -> None:
        args = SimulatedArgs.model_validate(ENGINE)
        expected = (
            [str(n), ticket(n), expected_text({"prompt": PROMPT.format(ticket(n))}, args)]
            for n in range(self.rows)
        )
        with (self._folder / "out.csv").open(newline="") as file:
            pairs = itertools.zip_longest(itertools.islice(csv.reader(file), 1, None), expected)
            wrong = sum(
                (row or [])[:5] != [*(right or ()), "succeeded", ""] for row, right in pairs
            )
        print(f"Rows of the output that are missing, extra, out of place or wrong: {wrong:,}")
        if wrong:
            self.misses.append(f"{wrong:,} rows of the output are wrong.")


def _kill_family(pid: int) -> None:
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    # All are paused first, so that none sees another die and tidies up.
    for number, process in itertools.product((signal.SIGSTOP, signal.SIGKILL), family):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def report_rates(trial: Trial) -> list[str]:
    seconds, left_out = [0.0] * 10, [0.0] * 10
    for index, (before, after) in enumerate(itertools.pairwise(trial.finishes)):
        is_by_kill = any(kill < after and before < kill + RECOVERY_SECONDS for kill in trial.kills)
        account = left_out if is_by_kill and after - before > PAUSE_SECONDS else seconds
        account[10 * index // len(trial.finishes)] += after - before
    rates = [len(trial.finishes) / 10 / each for each in seconds]
    print("\ntenth  rows a second  seconds left out, in which no row ended after a kill")
    for tenth, (rate, lost) in enumerate(zip(rates, left_out, strict=True), 1):
        print(f"{tenth:>5}  {rate:>13,.0f}  {lost:.1f}")
    print(f"last against first: {rates[-1] / rates[0]:.0%} (goal: at least {RATE_GOAL:.0%})")
    print(f"last against best:  {rates[-1] / max(rates):.0%} (admission competes with the first)")
    return [] if rates[-1] >= RATE_GOAL * rates[0] else ["The last tenth is too slow."]


def report_memory(small: Trial, large: Trial) -> list[str]:
    print(f"\n{'peak MiB':<26}{small.rows:>10,}{large.rows:>11,}  (goal: at most +20%)")
    misses = []
    for name, peak in sorted(large.peaks.mebibytes.items()):
        base = small.peaks.mebibytes[name]
        growth = peak / base if base else float("inf")
        print(f"{name:<26}{base:>10.0f}{peak:>11.0f}  {growth - 1:+.0%}")
        if growth > MEMORY_GOAL and name != SHARED_BUFFERS:
            misses.append(f"The memory of {name} grew by {growth - 1:.0%}.")
    print(METHOD)
    return misses


def measure(rows: int, *, killed: bool) -> Trial:
    with tempfile.TemporaryDirectory() as folder:
        trial, started = Trial(Path(folder), rows), time.monotonic()
        asyncio.run(trial.run(killed=killed))
    print(f"With starts, kills and checks, that took {time.monotonic() - started:.0f} s.\n")
    return trial


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_440_000)
    rows = parser.parse_args().rows
    small, large = measure(rows // 10, killed=False), measure(rows, killed=True)
    print(machine())
    misses = small.misses + large.misses + report_rates(large) + report_memory(small, large)
    if misses:
        raise SystemExit("\n".join(f"MISSED: {miss}" for miss in misses))


if __name__ == "__main__":
    main()
