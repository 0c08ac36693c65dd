"""A bare client that picks the least loaded engine, and the same client behind `sglang-router`.

`vllm-router` would not do: it matches prefixes by token ids from vLLM's `/v1/completions/render`,
which the simulated server lacks, and without them it silently ignores the caches.
"""

import asyncio
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import aiohttp
import httpx
import orjson

from benchmarks.compare.servers import free_port, running
from benchmarks.scheduling import engines
from benchmarks.scheduling.runs import Answer, Run, Send, as_they_arrive, measure
from benchmarks.scheduling.workloads import Item
from queue_service.protocol.bodies import COMPLETIONS
from queue_service.tools.local.ports import HOST

NAMES = ("bare", "router")
IMBALANCES = (64, 8)
"""Values of the router's --balance-abs-threshold. The first is its default."""
_START_SECONDS = 30


class Rival(NamedTuple):
    name: str
    in_flight: int | None = None
    imbalance: int = IMBALANCES[0]

    def __str__(self) -> str:
        limit = f", {self.in_flight} in flight" if self.in_flight else ""
        threshold = f", imbalance {self.imbalance}" if self.name == "router" else ""
        return self.name + limit + threshold

    @contextmanager
    def start(self, urls: list[str]) -> Iterator[Send]:
        if self.name == "bare":
            yield partial(_post_all, urls, self.in_flight)
        else:
            with _router(urls, self.imbalance) as url:
                yield partial(_post_all, [url], self.in_flight)

    def run(self, items: list[Item], speedup: float) -> Run:
        with engines.start(speedup) as fleet, self.start(fleet.urls) as send:
            return measure(fleet, send, items)


def tune(name: str, items: list[Item], speedup: float, limits: list[int]) -> tuple[Rival, Run]:
    """Find a rival's fastest number in flight, and then the router's fastest threshold."""
    runs: dict[Rival, Run] = {}

    def fastest_with(rivals: list[Rival]) -> Rival:
        for rival in rivals:
            run = runs[rival] = rival.run(items, speedup)
            print(f"  tuning {rival}: {run.seconds:.1f} s, {run.cpu}")
        return min(runs, key=lambda rival: runs[rival].seconds)

    best = fastest_with([Rival(name, limit) for limit in limits])
    if name == "router":
        best = fastest_with([best._replace(imbalance=each) for each in IMBALANCES[1:]])
    return best, runs[best]


async def _post_all(urls: list[str], in_flight: int | None, items: list[Item]) -> list[Answer]:
    loads, room = dict.fromkeys(urls, 0), asyncio.Semaphore(in_flight or len(items))

    async def post(item: Item) -> Answer:
        async with room:
            url = min(loads, key=loads.__getitem__)
            loads[url] += 1
            async with session.post(url + COMPLETIONS, data=orjson.dumps(item.body)) as reply:
                text = orjson.loads(await reply.read())["choices"][0]["text"]
            loads[url] -= 1
        return Answer(text, time.time())

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=1800),
        headers={"Content-Type": "application/json"},
        raise_for_status=True,
    ) as session:
        tasks = [asyncio.create_task(post(item)) async for item in as_they_arrive(items)]
        return await asyncio.gather(*tasks)


@cache
def _router_program() -> str:
    if found := shutil.which("sglang-router"):
        return found
    install = Path(__file__).parents[2] / "scripts" / "install"
    return f"{subprocess.check_output([install, 'peers'], text=True).strip()}/bin/sglang-router"


@contextmanager
def _router(urls: list[str], imbalance: int) -> Iterator[str]:
    port = free_port()
    command = [_router_program(), "launch", "--policy=cache_aware", "--worker-urls", *urls]
    command += [f"--host={HOST}", f"--port={port}", f"--balance-abs-threshold={imbalance}"]
    command += [f"--prometheus-host={HOST}", f"--prometheus-port={free_port()}"]
    command += ["--worker-startup-check-interval=1", "--log-level=error"]
    url, give_up_at = f"http://{HOST}:{port}", time.monotonic() + _START_SECONDS
    # This environment has no proxy, and no address to send traces to.
    with running(command, stdout=subprocess.DEVNULL, env={"HF_HUB_OFFLINE": "1"}) as router:
        while _count_workers(url) < len(urls):
            if router.poll() is not None or time.monotonic() > give_up_at:
                raise SystemExit("sglang-router did not start.")
            time.sleep(0.05)
        yield url


def _count_workers(url: str) -> int:
    with suppress(httpx.HTTPError):
        listing = httpx.get(f"{url}/workers", trust_env=False).raise_for_status().json()
        return sum(worker["is_healthy"] for worker in listing["workers"])
    return 0
