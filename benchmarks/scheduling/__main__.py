"""The service beside a bare client and a cache-aware router, on four simulated GPUs.

Each side gets new engines, and every answer is checked. Token counts and the times of first tokens
come from the engines. Times are in a GPU's seconds: the clock's, times the speed-up. A speed-up
therefore magnifies the service's own delays, and a CPU load near 100% makes a figure meaningless.
"""

import argparse
import resource
import signal
import sys
import time
from pathlib import Path

from benchmarks.report import machine
from benchmarks.scheduling import latency, rivals, service, throughput

MEASURES = {
    "trace": throughput.trace,
    "documents": throughput.documents,
    "arrivals": latency.arrivals,
    "unshared-short": throughput.unshared_short,
    "unshared-long": throughput.unshared_long,
    "urgent-slots": latency.urgent_slots,
    "urgent-cache": latency.urgent_cache,
    "deadlines": latency.deadlines,
}
SIDES = [*rivals.NAMES, "service"]


def positive(text: str) -> float:
    if not 0 < (number := float(text)) < float("inf"):
        raise ValueError(text)
    return number


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scheduling", description=__doc__)
    add = parser.add_argument
    add("trace", type=Path, help="Mooncake's conversation_trace.jsonl, which may be gzipped")
    add("--only", nargs="+", choices=MEASURES, default=list(MEASURES), help="the measures to run")
    add("--sides", nargs="+", choices=SIDES, default=SIDES)
    add("--ways", nargs="+", choices=service.WAYS, help="how queued work reaches the service")
    add("--lines", type=int, help="the number of requests; each measure has its own default")
    add("--speedup", type=positive, help="of the engines; each measure has its own default")
    add("--capacity", type=positive, help="the router's requests a second; if unset, measured")
    options = parser.parse_args()
    if not options.trace.is_file():
        parser.error(f"{options.trace} is not a file")
    if options.lines is not None and options.lines < 10:
        parser.error("--lines must be at least 10")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65_536), most_files))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(line_buffering=True)
    print(machine())
    for name in options.only:
        print(f"\n== {name}")
        began = time.monotonic()
        MEASURES[name](options)
        print(f"({time.monotonic() - began:.0f} s by the clock)")


if __name__ == "__main__":
    main()
