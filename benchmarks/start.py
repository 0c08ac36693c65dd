"""Seconds from `queue-service dev` to ready, and to the default model's first token.

The first start makes the data folder and fills the caches. It is printed, but not counted as warm.
"""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks.dev_stack import dev_in
from benchmarks.report import machine, spread
from queue_service import Client


def time_start(folder: Path) -> tuple[float, float]:
    started = time.perf_counter()
    with dev_in(folder) as facts:
        ready = time.perf_counter() - started
        with Client(facts["url"]) as client:
            client.submit("Hi", max_tokens=1).result(timeout=300)
        return ready, time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as folder:
        first, *warm = [time_start(Path(folder, "data")) for _ in range(repeats + 1)]
    print(machine())
    print(f"first start, to ready:  {first[0]:.1f}")
    print("warm, to ready:        ", spread([ready for ready, _ in warm], ".1f"))
    print("warm, to a first token:", spread([answered for _, answered in warm], ".1f"))


if __name__ == "__main__":
    main()
