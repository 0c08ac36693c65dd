"""This checkout's speed beside an earlier release, in one run.

Each side is `dev` with an engine that takes no time, started afresh for each repeat, in an order
that reverses. The release comes from git's history, and runs in this checkout's environment.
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


def export(commit: str, folder: Path) -> dict[str, str]:
    """Lay a commit out as it would be installed. Returns the environment that runs it."""
    for prefix, paths in (("", "queue_service"), ("queue_service/", "api consumers migrations")):
        command = ["git", "-C", _ROOT, "archive", f"--prefix={prefix}", commit, *paths.split()]
        archive = subprocess.check_output(command)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return {"PYTHONPATH": str(folder)}


async def measure(facts: dict[str, Any], count: int) -> dict[str, float]:
    ledger = await asyncpg.connect(facts["postgres"])

    async def rate(post: Any, size: int, callers: int) -> float:
        bodies = [workload.body(prompt) for prompt in workload.prompts(size, seed=size)]
        goal = size + await ledger.fetchval("SELECT count(*) FROM ledger.results")
        began = time.perf_counter()
        async with asyncio.timeout(_STALL_SECONDS):
            await post(facts["url"], bodies, callers)
            while await ledger.fetchval("SELECT count(*) FROM ledger.results") < goal:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
        return size / (time.perf_counter() - began)

    def delay(client: Client) -> float:
        began = time.perf_counter()
        client.submit("Hi").result(_STALL_SECONDS)
        return 1000 * (time.perf_counter() - began)

    await rate(post_in_arrays, count // 10, 1)
    with Client(facts["url"]) as client:
        figures = {"ms for one request": statistics.median(delay(client) for _ in range(100))}
    figures["single submits ended a second"] = await rate(post_singly, count // 10, 64)
    figures["requests in arrays ended a second"] = await rate(post_in_arrays, count, 4)
    await ledger.close()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", help="a commit")
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(machine())
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as folder:
        sides = [("release", export(options.release, Path(folder))), ("checkout", {})]
        for _ in range(options.repeats):
            for side, env in sides:
                with dev_with(_SETTINGS, env=env) as facts:
                    for name, value in asyncio.run(measure(facts, options.requests)).items():
                        found[name][side].append(value)
            sides.reverse()
    for name, of in found.items():
        ratios = [new / old for new, old in zip(of["checkout"], of["release"], strict=True)]
        figures = (f"{side} {spread(values, ',.1f')}" for side, values in of.items())
        print(f"{name}: {', '.join(figures)}, ratio {spread(ratios, '.2f')}")


if __name__ == "__main__":
    main()
