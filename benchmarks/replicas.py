"""Requests a second through the whole service with more and more replicas, as a share of linear.

Each count gets a new `dev` and the same number of requests a replica. The time is from the first
submit to the last answer in the caller's hands, once every replica is ready and warm.
"""

import argparse
import statistics
import time
from typing import Any

from benchmarks.dev_stack import dev_with, wait_until_ready
from benchmarks.report import machine, spread
from queue_service import Client

GOAL = 0.9
SLOTS, TOKENS = 32, 100
_START_SECONDS = 180


def rate_of(client: Client, requests: int) -> float:
    prompts = [f"{time.time()} {n} " + "Why is the sky blue? " * 48 for n in range(requests)]
    started = time.perf_counter()
    succeeded = sum(status.status == "succeeded" for status in client.map(prompts, progress=False))
    if succeeded != requests:
        raise SystemExit(f"Only {succeeded} of {requests} requests succeeded.")
    return requests / (time.perf_counter() - started)


def measure(replicas: int, options: argparse.Namespace) -> list[float]:
    args: dict[str, Any] = {"slots": SLOTS, "token_seconds": SLOTS / TOKENS / options.rate}
    args |= {"min_output_tokens": TOKENS, "max_output_tokens": TOKENS, "prefill_token_seconds": 0}
    model = {"name": "chat", "engine": {"type": "simulated", "args": args}, "replicas": replicas}
    with dev_with({"models": [model]}) as facts, Client(facts["url"]) as client:
        wait_until_ready(facts["url"], replicas, _START_SECONDS)
        rate_of(client, 2 * SLOTS * replicas)
        return [rate_of(client, options.requests * replicas) for _ in range(options.repeats)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--requests", type=int, default=40 * SLOTS, help="for each replica")
    parser.add_argument("--rate", type=float, default=20, help="requests a second of one engine")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(machine())
    print(f"An engine has {SLOTS} slots and can end {options.rate:g} requests a second.")
    each = None
    for replicas in options.replicas:
        rates = measure(replicas, options)
        each = each or statistics.median(rates) / replicas
        shares = [rate / (each * replicas) for rate in rates]
        verdict = "" if statistics.median(shares) >= GOAL else f", under the goal of {GOAL:.0%}"
        figures = f"{spread(rates, '.1f')} requests a second, {spread(shares, '.1%')} of linear"
        print(f"{replicas} replicas: {figures}{verdict}", flush=True)


if __name__ == "__main__":
    main()
