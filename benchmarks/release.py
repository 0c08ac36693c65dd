"""This checkout's speed beside an earlier release, in one run.

Each side is `dev` with an engine that takes no time. Both stay up, and take short turns in an order
that reverses, so that machine noise affects them equally. The release comes from git's history, and
runs in this checkout's environment.
"""

import argparse
import asyncio
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import asyncpg

from benchmarks.compare import workload
from benchmarks.compare.posting import post_in_arrays, post_singly
from benchmarks.dev_stack import dev_with
from benchmarks.report import machine, spread
from queue_service import Client

_ROOT = Path(__file__).parents[1]
_ENGINE = workload.INSTANT.model_dump(exclude_defaults=True)
_SETTINGS = {"models": [{"name": "chat", "engine": {"type": "simulated", "args": _ENGINE}}]}
_STALL_SECONDS = 120
_IS_DONE = """
    SELECT CASE WHEN EXISTS (SELECT FROM ledger.queue) OR EXISTS (SELECT FROM ledger.outbox)
        THEN false ELSE (SELECT count(*) FROM ledger.results) >= $1 END
"""


def export(commit: str, folder: Path) -> dict[str, str]:
    """Lay a commit out as it would be installed. Returns the environment that runs it."""
    for prefix, paths in (("", "queue_service"), ("queue_service/", "api consumers migrations")):
        command = ["git", "-C", _ROOT, "archive", f"--prefix={prefix}", commit, *paths.split()]
        archive = subprocess.check_output(command)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return {"PYTHONPATH": str(folder)}


async def rate(facts: dict[str, Any], post: Any, count: int, callers: int) -> float:
    """Requests a second, from the first submit until all results are stored and published."""
    ledger = await asyncpg.connect(facts["postgres"])
    bodies = [workload.body(prompt) for prompt in workload.prompts(count, seed=count)]
    goal = count + await ledger.fetchval("SELECT count(*) FROM ledger.requests")
    began = time.perf_counter()
    async with asyncio.timeout(_STALL_SECONDS):
        await post(facts["url"], bodies, callers)
        while not await ledger.fetchval(_IS_DONE, goal):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    seconds = time.perf_counter() - began
    await ledger.close()
    return count / seconds


def latency(facts: dict[str, Any]) -> float:
    times = []
    with Client(facts["url"]) as client:
        for _ in range(40):
            began = time.perf_counter()
            client.submit("Hi").result(_STALL_SECONDS)
            times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times)


MEASURES = {
    "arrays, requests a second": lambda facts: asyncio.run(rate(facts, post_in_arrays, 8000, 4)),
    "singles, requests a second": lambda facts: asyncio.run(rate(facts, post_singly, 1000, 64)),
    "one request, ms": latency,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", help="a commit")
    parser.add_argument("--repeats", type=int, default=14)
    options = parser.parse_args()
    print(machine())
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with (
        tempfile.TemporaryDirectory() as folder,
        dev_with(_SETTINGS, env=export(options.release, Path(folder))) as release,
        dev_with(_SETTINGS) as checkout,
    ):
        sides = [("release", release), ("checkout", checkout)]
        for repeat in range(options.repeats + 1):
            for name, measure in MEASURES.items():
                for side, facts in sides:
                    value = measure(facts)
                    if repeat:  # The first is the warm-up.
                        found[name][side].append(value)
            sides.reverse()
    for name, of in found.items():
        ratios = [new / old for new, old in zip(of["checkout"], of["release"], strict=True)]
        figures = (f"{side} {spread(values, ',.1f')}" for side, values in of.items())
        print(f"{name}: {', '.join(figures)}, ratio {spread(ratios, '.2f')}")


if __name__ == "__main__":
    main()
