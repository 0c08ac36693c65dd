"""Seconds from `queue-service dev` to ready, and to the default model's first token.

The first start makes the data folder and fills the caches. It is printed, but not counted as warm.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.report import machine, spread
from queue_service import Client


def time_start(folder: Path) -> tuple[float, float]:
    ready_file = folder / "dev.json"
    command = [
        sys.executable,
        "-P",
        "-m",
        "queue_service",
        "dev",
        "--port=0",
        f"--data-dir={folder}",
    ]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as dev:
        try:
            while not ready_file.exists():
                if dev.poll() is not None:
                    raise SystemExit("dev did not start. Run it by hand to see why.")
                time.sleep(0.05)
            ready = time.perf_counter() - started
            with Client(json.loads(ready_file.read_text())["url"]) as client:
                client.submit("Hi", max_tokens=1).result(timeout=300)
            return ready, time.perf_counter() - started
        finally:
            dev.terminate()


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
