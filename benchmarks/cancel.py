"""Seconds from a cancel, or from the end of `expires_in`, until the engine's slot is free.

It runs the whole service, with the simulated engine in the replica's process and behind HTTP. Each
engine has one slot, which an endless request holds while a second one waits inside the engine. The
slot counts as free at the second one's first token, which the engine itself writes to its trace.
So each figure includes one token's time. A cancel is timed from before the SDK's call.
"""

import argparse
import asyncio
import hashlib
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import yaml

from benchmarks.concurrency import simulated_server
from benchmarks.report import machine, spread
from queue_service import Client
from queue_service.tools.local.stack import running_stack

T = TypeVar("T")

EXPIRES_IN = 1.5
MODELS = ("in-process", "http")


def until(probe: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + 60
    while not (found := probe()):
        if time.monotonic() > deadline:
            raise SystemExit("A request did not start within 60 s.")
        time.sleep(0.02)
    return found


def first_token_at(traces: Path, prompt: str) -> float | None:
    name = hashlib.sha256(prompt.encode()).hexdigest()[:16]
    lines = (line for file in traces.iterdir() for line in file.read_text().splitlines())
    return next((float(line.split("\t")[0]) for line in lines if name in line), None)


def time_one(client: Client, traces: Path, model: str, how: str, number: int) -> float:
    holding, waiting = (f"{model} {how} {number} {role}" for role in ("holds", "waits"))
    # Vary the length, so that expiry falls anywhere in the maintenance cycle.
    lifetime = EXPIRES_IN + random.random() / 4 if how == "expiry" else 600
    endless = {"max_tokens": 100_000, "ignore_eos": True}
    holder = client.submit(holding, model=model, expires_in=lifetime, **endless)
    until(lambda: first_token_at(traces, holding))
    waiter = client.submit(waiting, model=model, max_tokens=1)
    until(lambda: waiter.status().status not in ("pending", "queued"))
    if how == "expiry":
        since = holder.status().created_at.timestamp() + lifetime
    else:
        time.sleep(0.05 + random.random() / 5)
        since = time.time()
        holder.cancel()
    waiter.result(60)
    if (ended := holder.status().status) != {"cancel": "cancelled", "expiry": "expired"}[how]:
        raise SystemExit(f"After its {how}, the request is {ended}.")
    return until(lambda: first_token_at(traces, waiting)) - since


def time_all(folder: Path, models: list[object], repeats: int) -> None:
    config = folder / "settings.yaml"
    config.write_text(yaml.safe_dump({"models": models, "default_model": MODELS[0]}))
    with running_stack(config, folder / "data", None) as url, Client(url) as client:
        print(machine())
        for model in MODELS:
            client.submit("Warm-up", model=model, max_tokens=1).result(120)
            for how in ("cancel", "expiry"):
                times = [time_one(client, folder / "traces", model, how, i) for i in range(repeats)]
                print(f"{how}, {model + ':':11} {spread(times, '.3f')} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=25)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as folder, asyncio.Runner() as runner:
        args = {"slots": 1, "token_seconds": 0.005, "trace_folder": f"{folder}/traces"}
        url = runner.run((server := simulated_server(args)).__aenter__())
        engines = {"type": "simulated", "args": args}, {"type": "openai", "base_url": url}
        try:
            models = [{"name": n, "engine": e} for n, e in zip(MODELS, engines, strict=True)]
            time_all(Path(folder), list(models), repeats)
        finally:
            runner.run(server.__aexit__(None, None, None))


if __name__ == "__main__":
    main()
