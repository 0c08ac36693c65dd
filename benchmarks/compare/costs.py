"""What a request and a token cost each part: CPU time, statements, WAL and memory.

python -m benchmarks.compare.costs LOAD --requests N
"""

import argparse
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from benchmarks.compare import servers, workload
from benchmarks.compare.gauges import Gauges, count_statements_in
from benchmarks.compare.options import hand_in, parse_options
from benchmarks.compare.sides.service import Service, settings_for, side_of
from benchmarks.dev_stack import dev_with
from benchmarks.peaks import actors_of

LOADS = {
    "idle": "Nothing is asked. `--requests` is the seconds to watch for.",
    "single": "One request at a time, through the SDK, on an engine that takes no time.",
    "accelerator": "A backlog on the simulated accelerator.",
    "flat_out": "A backlog on an engine that takes no time.",
}
_LOOK_SECONDS = 1
"""Seldom, since our own looks at the ledger are counted too."""
_SHOWN_STATEMENTS = 12


def run(load: str, requests: int, seed: int, data: Path) -> dict[str, Any]:
    count_statements_in(data)
    with (
        servers.engine(workload.ACCELERATOR) if load == "accelerator" else nullcontext() as engine,
        dev_with(settings_for(engine), data=data) as facts,
        side_of(facts, _LOOK_SECONDS) as side,
    ):
        gauges = Gauges(facts, actors_of(facts))
        _apply(side, load, workload.prompts(max(requests // 50, 1), ~seed))
        prompts = workload.prompts(requests, seed)
        before, started = gauges.start(), time.monotonic()
        _apply(side, load, prompts)
        after, seconds = gauges.read(), time.monotonic() - started
        statements = gauges.statements()
        responses = side.responses() if load == "accelerator" else []
        _show(statements)
        return {
            "requests": requests,
            "seconds": seconds,
            "tokens": sum(response["usage"]["completion_tokens"] for response in responses),
            "statements": sum(statement["calls"] for statement in statements),
            "wal_bytes": after.wal_bytes - before.wal_bytes,
            "cpu_seconds": after.cpu_seconds - before.cpu_seconds,
            "mebibytes": gauges.mebibytes(),
        }


def _apply(side: Service, load: str, prompts: list[str]) -> None:
    if load == "idle":
        time.sleep(len(prompts))
    elif load == "single":
        for prompt in prompts:
            side.ask(prompt)
    else:
        side.load(prompts)
    side.wait_until_published()


def _show(statements: list[dict[str, Any]]) -> None:
    print("  calls   plan ms    run ms   WAL KiB  statement", file=sys.stderr)
    for s in statements[:_SHOWN_STATEMENTS]:
        figures = f"{s['calls']:7} {s['plan_ms']:9.0f} {s['run_ms']:9.0f} {s['wal_bytes'] >> 10:9}"
        print(figures, "", " ".join(s["query"].split())[:60], file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("load", choices=LOADS)
    options = parse_options(parser)
    with tempfile.TemporaryDirectory() as folder:
        data = options.data or Path(folder)
        hand_in(run(options.load, options.requests, options.seed, data), options.out)


if __name__ == "__main__":
    main()
