"""What thousands of waiting clients cost one API process and its Postgres.

Each client has a connection and a request of its own. The model is paused, so that all of them
wait at once, first with `?wait=` and then on event streams. They all connect in one burst. After a
quiet spell the model is resumed, and each must get its whole answer with no second try.
"""

import argparse
import asyncio
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import asyncpg
import psutil
import yaml

from benchmarks.report import machine
from queue_service.protocol.limits import MAX_ARRAY_ITEMS, MAX_WAIT_SECONDS
from queue_service.settings import PostgresSettings

ENGINE = {"slots": 512, "token_seconds": 0.02, "min_output_tokens": 16, "max_output_tokens": 32}
MODEL = {"name": "chat", "engine": {"type": "simulated", "args": ENGINE}, "max_in_flight": 1024}
USUAL_OPEN_FILES = 1024
OWN_CONNECTIONS = 2
"""What an API process holds beside its pool, to listen for signals."""
PATIENCE_SECONDS = 120

_CALM_SECONDS = 12
"""An idle connection may take ten seconds to add its statements to the statistics."""
_CONNECTIONS = "SELECT count(*) FROM pg_stat_activity WHERE client_port = ANY ($1::int[])"
_STATEMENTS = "SELECT sum(xact_commit + xact_rollback)::bigint FROM pg_stat_database"

Waiter = Callable[[aiohttp.ClientSession, str], Awaitable[str]]


class Gauges:
    def __init__(self, facts: dict[str, Any], postgres: "asyncpg.Pool[Any]") -> None:
        self.api = psutil.Process(facts["pids"]["api"])
        self.most_connections = 0
        self._port = urlsplit(facts["postgres"]).port
        self._postgres = postgres

    async def connections(self) -> int:
        sockets = await asyncio.to_thread(self.api.net_connections, "tcp4")
        ports = [s.laddr.port for s in sockets if s.raddr and s.raddr.port == self._port]
        count: int = await self._postgres.fetchval(_CONNECTIONS, ports)
        self.most_connections = max(self.most_connections, count)
        return count

    async def keep_counting(self) -> None:
        while True:
            await self.connections()
            await asyncio.sleep(1)

    async def spell(self, seconds: float) -> str:
        """Statements are those of the whole service: intake, replica and maintenance poll too."""
        before = await self._postgres.fetchval(_STATEMENTS)
        self.api.cpu_percent()
        await asyncio.sleep(seconds)
        rate = (await self._postgres.fetchval(_STATEMENTS) - before) / seconds
        return (
            f"{await self.connections()} connections, {rate:.0f} statements a second, "
            f"{self.api.memory_info().rss / 2**20:.0f} MiB, {self.api.cpu_percent():.0f}% of a core"
        )

    async def await_calm(self, files: int) -> float:
        """When the API had taken all its clients in, and had done with their arrival."""
        busy_at = began = time.monotonic()
        self.api.cpu_percent()
        while time.monotonic() < min(busy_at + _CALM_SECONDS, began + PATIENCE_SECONDS / 2):
            await asyncio.sleep(1)
            if self.api.cpu_percent() > 20 or self.api.num_fds() < files:
                busy_at = time.monotonic()
        return busy_at


async def by_waiting(http: aiohttp.ClientSession, request_id: str) -> str:
    async with http.get(f"/v1/requests/{request_id}?wait={MAX_WAIT_SECONDS}") as reply:
        status = await reply.json()
    return "answered" if status.get("text") else f"HTTP {reply.status} {status.get('status', '')}"


async def by_streaming(http: aiohttp.ClientSession, request_id: str) -> str:
    text, event = "", b""
    async with http.get(f"/v1/requests/{request_id}/events") as reply:
        async for line in reply.content:
            field, _, value = line.rstrip().partition(b": ")
            if field == b"event":
                event = value
            elif field == b"data" and event == b"delta":
                text += json.loads(value)["text"]
            elif field == b"data" and event == b"done":
                return "answered" if text and text == json.loads(value)["text"] else "wrong text"
    return f"HTTP {reply.status} with no end"


async def post(http: aiohttp.ClientSession, path: str, document: Any) -> Any:
    async with http.post(path, json=document, raise_for_status=True) as reply:
        return await reply.json()


async def queue_up(http: aiohttp.ClientSession, count: int) -> list[str]:
    await post(http, "/v1/pause", {"model": "chat"})
    request_ids: list[str] = []
    for start in range(0, count, MAX_ARRAY_ITEMS):
        prompts = [{"prompt": f"Row {i}"} for i in range(start, count)[:MAX_ARRAY_ITEMS]]
        request_ids += (s["id"] for s in (await post(http, "/v1/requests", prompts))["data"])
    return request_ids


async def trial(url: str, gauges: Gauges, waiter: Waiter, options: argparse.Namespace) -> bool:
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(total=PATIENCE_SECONDS + options.seconds)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as http:
        request_ids = await queue_up(http, options.clients)
        await asyncio.sleep(2)
        began = time.monotonic()
        clients = asyncio.gather(*(waiter(http, i) for i in request_ids), return_exceptions=True)
        calm_at = await gauges.await_calm(options.clients)
        print(f"  the API was busy with their arrival for {calm_at - began:.0f} s")
        print(f"  with {gauges.api.num_fds()} open files:", await gauges.spell(options.seconds))
        began = time.monotonic()
        await post(http, "/v1/resume", {"model": "chat"})
        outcomes = Counter(o if isinstance(o, str) else type(o).__name__ for o in await clients)
    print(f"  {time.monotonic() - began:.1f} s after the resume: {dict(outcomes)}")
    return bool(outcomes["answered"] == options.clients)


async def measure(facts: dict[str, Any], options: argparse.Namespace) -> bool:
    async with asyncpg.create_pool(facts["postgres"], min_size=2, max_size=2) as postgres:
        gauges, passed = Gauges(facts, postgres), []
        await asyncio.sleep(_CALM_SECONDS)
        print("no clients:", await gauges.spell(options.seconds))
        counting = asyncio.create_task(gauges.keep_counting())
        for name, waiter in (("?wait=", by_waiting), ("event streams", by_streaming)):
            print(f"{options.clients} clients, {name}")
            passed.append(await trial(facts["url"], gauges, waiter, options))
        counting.cancel()
    bound = PostgresSettings().pool_size + OWN_CONNECTIONS
    print(f"most connections at any time: {gauges.most_connections} (goal: at most {bound})")
    return all(passed) and gauges.most_connections <= bound


@contextmanager
def running_dev(folder: Path) -> Iterator[dict[str, Any]]:
    """It starts with the usual limit on open files, which the API must raise by itself."""
    config, ready, log = folder / "settings.yaml", folder / "data/dev.json", folder / "dev.log"
    config.write_text(yaml.safe_dump({"models": [MODEL]}))
    command = [sys.executable, "-m", "queue_service", "dev", "--port=0", f"--config={config}"]
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (USUAL_OPEN_FILES, hard))
    with log.open("w") as output:
        dev = subprocess.Popen(
            [*command, f"--data-dir={ready.parent}"], stdout=output, stderr=output
        )
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65_536), hard))
        until = time.monotonic() + PATIENCE_SECONDS
        while not ready.exists():
            if dev.poll() is not None or time.monotonic() > until:
                raise SystemExit(f"`dev` did not start:\n{log.read_text()}")
            time.sleep(0.1)
        yield json.loads(ready.read_text())
    finally:
        dev.terminate()
        dev.wait(PATIENCE_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=5000)
    parser.add_argument("--seconds", type=float, default=20, help="of each quiet spell")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, running_dev(Path(folder)) as facts:
        print(machine())
        has_passed = asyncio.run(measure(facts, options))
    print("met" if has_passed else "MISSED")
    raise SystemExit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
