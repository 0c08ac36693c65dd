"""What limits cost with 1,000 tenants, how far they are overshot, and how soon a change holds.

For the cost, one `dev` runs an earlier commit without limits, and another this checkout with limits
that nobody reaches. They take many short turns, because a machine's speed drifts.
All work is paused during the submits, and then the backlog is claimed and ended.
"""

import argparse
import asyncio
import copy
import itertools
import json
import secrets
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
import asyncpg

from benchmarks.compare import workload
from benchmarks.dev_stack import dev_in, dev_with
from benchmarks.release import Figures, export, show
from benchmarks.report import machine
from queue_service import Client, UnavailableError
from queue_service.ledger.auth.keys import hashed
from queue_service.tools.local.ports import free_port

TENANTS = [f"team-{number}" for number in range(1000)]
LIMITS = {"models": ["chat"], "rate": "6000/min", "budget": {"tokens": 10**9}}
SUBMITS, CALLERS = 3000, 64
BUDGET, RATE, API_PROCESSES = 50_000, 1200, 3

_NEW_KEYS = """
    INSERT INTO ledger.api_keys (id, hash, tenant, admin, hint)
    SELECT tenant, hash, tenant, true, '' FROM unnest($1::text[], $2::bytea[]) k (tenant, hash)
"""


def settings(engine: dict[str, Any], **more: Any) -> dict[str, Any]:
    model = {"name": "chat", "engine": {"type": "simulated", "args": engine}}
    return {"auth": "keys", "models": [model], **more}


async def make_keys(facts: dict[str, Any], tenants: list[str]) -> list[str]:
    made = [f"qs_{secrets.token_hex(22)[:43]}" for _ in tenants]
    ledger = await asyncpg.connect(facts["postgres"])
    await ledger.execute(_NEW_KEYS, tenants, list(map(hashed, made)))
    await ledger.close()
    return made


async def submit(calls: Iterator[tuple[str, str]]) -> Counter[int]:
    """Post to each URL with its key, and count the replies' statuses."""
    statuses = Counter[int]()

    async def keep_posting() -> None:
        for url, key in calls:
            body, headers = {"prompt": "Hi", "max_tokens": 1}, {"Authorization": f"Bearer {key}"}
            async with session.post(f"{url}/v1/requests", json=body, headers=headers) as reply:
                await reply.read()
                statuses[reply.status] += 1

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(keep_posting() for _ in range(CALLERS)))
    return statuses


async def until_queue_has(facts: dict[str, Any], count: int) -> None:
    ledger = await asyncpg.connect(facts["postgres"])
    async with asyncio.timeout(300):
        while await ledger.fetchval("SELECT count(*) FROM ledger.queue") != count:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    await ledger.close()


def rates(facts: dict[str, Any], keys: list[str]) -> tuple[float, float]:
    """Submits a second, and then claims a second."""
    with Client(facts["url"], keys[0]) as admin:
        admin.pause(all=True)
        began = time.perf_counter()
        calls = ((facts["url"], keys[n % len(keys)]) for n in range(SUBMITS))
        if (statuses := asyncio.run(submit(calls))) != {202: SUBMITS}:
            raise SystemExit(f"Submits got {statuses}.")
        submitted = time.perf_counter()
        asyncio.run(until_queue_has(facts, SUBMITS))
        resumed = time.perf_counter()
        admin.resume(all=True)
        asyncio.run(until_queue_has(facts, 0))
        return SUBMITS / (submitted - began), SUBMITS / (time.perf_counter() - resumed)


def compare(commit: str, repeats: int) -> None:
    found: Figures = defaultdict(lambda: defaultdict(list))
    engine = workload.INSTANT.model_dump(exclude_defaults=True)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        sides = []
        for side, env, limits in [
            ("release", export(commit, Path(folder)), {}),
            ("checkout", {}, LIMITS),
        ]:
            # Copies, or the YAML would have aliases.
            tenants = {name: copy.deepcopy(limits) for name in TENANTS}
            facts = stack.enter_context(dev_with(settings(engine, tenants=tenants), env=env))
            sides.append((side, facts, keys := asyncio.run(make_keys(facts, TENANTS))))
            rates(facts, keys)  # To warm up.
        for repeat in range(repeats):
            for side, facts, keys in reversed(sides) if repeat % 2 else sides:
                submits, claims = rates(facts, keys)
                found["submits a second"][side].append(submits)
                found["claims a second"][side].append(claims)
    show(found)


def budget_overshoot(client: Client, file: Path, document: dict[str, Any]) -> None:
    """A backlog of 100-token answers on 64 slots, at 20 ms a token. Then the budget is raised."""
    client.pause(all=True)
    for _ in range(1000):
        client.submit("Hi", max_tokens=100, ignore_eos=True)
    client.resume(all=True)

    def state() -> Any:
        return next(tenant for tenant in client.tenants() if tenant.name == "spender")

    while state().budget.left or state().running:
        time.sleep(0.2)
    over = client.usage(tenant="spender")["total"]["total_tokens"] - BUDGET
    print(
        f"A budget of {BUDGET:,} tokens was overshot by {over:,}. {state().queued} requests wait."
    )
    document["tenants"]["spender"]["budget"]["tokens"] = 10**9
    file.write_text(json.dumps(document))
    began = time.monotonic()
    while not state().running:
        time.sleep(0.1)
    print(f"They ran {time.monotonic() - began:.1f} s after the file raised the budget.")
    client.cancel(all=True)


@contextmanager
def another_api(facts: dict[str, Any], file: Path, key: str) -> Iterator[str]:
    port = free_port()
    env = {"QS_POSTGRES__URL": facts["postgres"], "QS_KAFKA__BOOTSTRAP_SERVERS": facts["kafka"]}
    command = [
        sys.executable,
        "-P",
        "-m",
        "queue_service",
        "api",
        f"--config={file}",
        f"--port={port}",
    ]
    with subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL) as api:
        try:
            with Client(url := f"http://127.0.0.1:{port}", key) as client:
                while not _answers(client):
                    if api.poll() is not None:
                        raise SystemExit("A second API process did not start.")
            yield url
        finally:
            api.terminate()


def _answers(client: Client) -> bool:
    with suppress(UnavailableError):
        return bool(client.tenants())
    return False


def rate_overshoot(urls: list[str], key: str) -> None:
    for seconds in (5, 20):
        began = time.monotonic()
        calls = zip(itertools.cycle(urls), itertools.repeat(key))
        statuses = asyncio.run(submit(until(calls, began + seconds)))
        allowed = RATE * (seconds == 5) + RATE / 60 * (time.monotonic() - began)
        print(f"In {seconds} s, {RATE}/min allows {allowed:,.0f}. Replies: {dict(statuses)}.")


def until(calls: Iterator[tuple[str, str]], deadline: float) -> Iterator[tuple[str, str]]:
    return itertools.takewhile(lambda _: time.monotonic() < deadline, calls)


def overshoot() -> None:
    tenants = {"spender": {"budget": {"tokens": BUDGET}}, "caller": {"rate": f"{RATE}/min"}}
    document = settings({"slots": 64, "token_seconds": 0.02}, tenants=tenants)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        (file := Path(folder, "settings.yaml")).write_text(json.dumps(document))
        facts = stack.enter_context(dev_in(Path(folder, "data"), f"--config={file}"))
        spender, caller = asyncio.run(make_keys(facts, list(tenants)))
        budget_overshoot(stack.enter_context(Client(facts["url"], spender)), file, document)
        more = [
            stack.enter_context(another_api(facts, file, caller)) for _ in range(API_PROCESSES - 1)
        ]
        rate_overshoot([facts["url"], *more], caller)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", help="to compare with; without it, only the overshoot")
    parser.add_argument("--repeats", type=int, default=12)
    options = parser.parse_args()
    print(machine())
    if options.commit:
        compare(options.commit, options.repeats)
    else:
        overshoot()


if __name__ == "__main__":
    main()
