"""The tokens that backlogged tenants get from two replicas, beside their weights.

Their answers differ in length, and the scheduler is not told so. The tenant with the least weight
and the longest answers comes first, and fills every slot. Tokens are summed from the stored results
of the requests that end in each window, and the first window opens once all three have work.
"""

import argparse
import asyncio
from collections import Counter
from typing import Any

import orjson

from benchmarks.dev_stack import dev_with
from benchmarks.ledger_load import fill
from benchmarks.report import machine
from queue_service.ledger.db.database import open_database
from queue_service.settings import PostgresSettings

WEIGHTS = {"one": 1, "two": 2, "four": 4}
ANSWERS = {"one": 400, "two": 25, "four": 100}
MODEL = {"name": "chat", "engine": {"type": "simulated", "args": {"slots": 32}}, "replicas": 2}

_ENDED = """
    SELECT tenant, response FROM ledger.results WHERE finished_at > now() - $1 * interval '1 second'
"""


async def measure(facts: dict[str, Any], seconds: float, windows: int) -> None:
    async with open_database(PostgresSettings(url=facts["postgres"])) as database:
        for tenant, tokens in ANSWERS.items():
            count = int(10_000 * seconds * windows / tokens)
            await fill(database, tenant, count, max_tokens=tokens, ignore_eos=True)
        for window in range(windows):
            await asyncio.sleep(seconds)
            used: Counter[str] = Counter()
            for tenant, response in await database.fetch(_ENDED, seconds):
                used[tenant] += orjson.loads(response)["usage"]["total_tokens"]
            print(f"from {window * seconds:.0f} to {(window + 1) * seconds:.0f} s:")
            report(used)


def report(used: Counter[str]) -> None:
    for tenant, weight in WEIGHTS.items():
        share, due = used[tenant] / used.total(), weight / sum(WEIGHTS.values())
        got = f"{used[tenant]:,} tokens, {share:.1%} for {due:.1%}, off by {share / due - 1:+.1%}"
        print(f"  weight {weight}, answers of {ANSWERS[tenant]}: {got}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="of each window")
    parser.add_argument("--windows", type=int, default=3)
    options = parser.parse_args()
    tenants = {name: {"weight": weight} for name, weight in WEIGHTS.items()}
    print(machine())
    with dev_with({"tenants": tenants, "models": [MODEL]}) as facts:
        asyncio.run(measure(facts, options.seconds, options.windows))


if __name__ == "__main__":
    main()
