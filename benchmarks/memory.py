"""The peak memory of the API and of a replica under large requests, at some load and ten times it.

All callers are one tenant. Throughout each load a small caller asks for one short answer after
another, from the same model. It needs Linux's /proc, and about 6 GB of disk.
"""

import argparse
import asyncio
import statistics
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.dev_stack import dev_with
from benchmarks.peaks import actors_of, peak_mebibytes
from benchmarks.report import machine

MIB = 1 << 20
GOALS = dict.fromkeys(("api", "replica", "intake", "delivery"), 512)
"""The most resident memory of each process, in MiB."""
ENGINE = {
    "slots": 2048,
    "token_seconds": 0.01,
    "prefill_token_seconds": 0,
    "context_tokens": 100_000_000,
    "cache_tokens": 0,
}
MODEL = {"name": "chat", "engine": {"type": "simulated", "args": ENGINE}}

_PIECE = b"abcdefg " * (8 << 10)
_STALL_SECONDS = 5

Load = Callable[[aiohttp.ClientSession, int], Awaitable[list[str]]]


async def prompt_of(size: int, tokens: int) -> AsyncIterator[bytes]:
    yield b'{"max_tokens": %4d, "ignore_eos": true, "prompt": "' % tokens
    for _ in range(size // len(_PIECE)):
        yield _PIECE
    yield b'"}'


def embedding(dimensions: int) -> dict[str, Any]:
    inputs = [f"Row {i}" for i in range(2048)]
    return {"url": "/v1/embeddings", "body": {"input": inputs, "dimensions": dimensions}}


async def submit(http: aiohttp.ClientSession, size: int, tokens: int, *, is_chunked: bool) -> str:
    """It comes back after a 503, as the SDK does."""
    length = sum([len(piece) async for piece in prompt_of(size, tokens)])
    headers = {} if is_chunked else {"Content-Length": str(length)}
    while True:
        async with http.post(
            "/v1/requests", data=prompt_of(size, tokens), headers=headers
        ) as reply:
            if reply.status != 503:
                reply.raise_for_status()
                return str((await reply.json())["id"])
        await asyncio.sleep(1)


async def post(http: aiohttp.ClientSession, path: str, document: Any) -> Any:
    async with http.post(path, json=document, raise_for_status=True) as reply:
        return await reply.json()


async def outcome(http: aiohttp.ClientSession, request_id: str, stall: float = 0) -> str:
    """The request's end state, read in pieces so that this process stays small."""
    stalls_until = time.monotonic() + stall
    while True:
        async with http.get(f"/v1/requests/{request_id}?wait=300") as reply:
            await asyncio.sleep(stalls_until - time.monotonic())
            head = await reply.content.readexactly(100)
            while await reply.content.readany():
                pass
        for state in ("succeeded", "failed"):
            if f'"status":"{state}"'.encode() in head:
                return state
        await asyncio.sleep(1)


async def submits(http: aiohttp.ClientSession, times: int) -> list[str]:
    """32 submits of 8 MiB at once, half of them chunked"""
    sent = (submit(http, 8 * MIB, 1, is_chunked=i % 2 == 1) for i in range(32 * times))
    return await asyncio.gather(*(outcome(http, i) for i in await asyncio.gather(*sent)))


async def readers(http: aiohttp.ClientSession, times: int) -> list[str]:
    """40 readers of a 10 MiB result, who take nothing for 5 s"""
    request_id = (await post(http, "/v1/requests", embedding(256)))["id"]
    await outcome(http, request_id)
    reading = (outcome(http, request_id, _STALL_SECONDS) for _ in range(40 * times))
    return await asyncio.gather(*reading)


async def prompts(http: aiohttp.ClientSession, times: int) -> list[str]:
    """120 prompts of 2 MiB, each with an answer of 3 s"""
    sent = [await submit(http, 2 * MIB, 300, is_chunked=False) for _ in range(120 * times)]
    return [await outcome(http, request_id) for request_id in sent]


async def embeddings(http: aiohttp.ClientSession, times: int) -> list[str]:
    """8 embedding requests of 2,048 inputs and 512 dimensions"""
    sent = [await post(http, "/v1/requests", embedding(512)) for _ in range(8 * times)]
    return [await outcome(http, status["id"]) for status in sent]


LOADS: dict[str, Load] = {load.__name__: load for load in (submits, readers, prompts, embeddings)}


async def ask_small(http: aiohttp.ClientSession, seconds: list[float]) -> None:
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
    while True:
        began = time.monotonic()
        await post(http, "/v1/chat/completions", body)
        seconds.append(time.monotonic() - began)
        await asyncio.sleep(0.1)


async def trial(url: str, pids: dict[str, int], load: Load, times: int) -> bool:
    for pid in pids.values():
        await asyncio.to_thread(Path(f"/proc/{pid}/clear_refs").write_text, "5")  # Resets the peak.
    seconds: list[float] = []
    began, connector = time.monotonic(), aiohttp.TCPConnector(limit=0)
    timeout = aiohttp.ClientTimeout(total=600)
    async with (
        aiohttp.ClientSession(url, connector=connector, timeout=timeout) as http,
        asyncio.TaskGroup() as tasks,
    ):
        small = tasks.create_task(ask_small(http, seconds))
        outcomes = Counter(await load(http, times))
        small.cancel()
    peaks = {role: peak_mebibytes(pid) for role, pid in pids.items()}
    print(
        f"  x{times}: {dict(outcomes)} in {time.monotonic() - began:.0f} s; {described(peaks)}; "
        f"{len(seconds)} small answers in {statistics.median(seconds):.2f} s, "
        f"at most {max(seconds):.1f} s",
        flush=True,
    )
    return set(outcomes) == {"succeeded"} and all(peaks[role] <= GOALS[role] for role in GOALS)


def described(mebibytes: dict[str, Any]) -> str:
    return ", ".join(f"{role} {size:.0f}" for role, size in mebibytes.items()) + " MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--times", nargs="+", type=int, default=[1, 10])
    options, passed = parser.parse_args(), []
    with dev_with({"models": [MODEL]}) as facts:
        found = actors_of(facts) | facts["pids"]
        pids = {role: found[role] for role in GOALS}
        print(f"{machine()}\ngoal: at most {described(GOALS)}")
        print("idle:", described({role: peak_mebibytes(pid) for role, pid in pids.items()}))
        for name in options.loads:
            print(LOADS[name].__doc__)
            passed += (
                asyncio.run(trial(facts["url"], pids, LOADS[name], n)) for n in options.times
            )
    print("met" if all(passed) else "MISSED")
    raise SystemExit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
