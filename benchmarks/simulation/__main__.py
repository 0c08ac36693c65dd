"""Replay a trace on four simulated replicas, under the policy and in order of arrival.

Everything has one tenant and one priority, and the ledger answers at once. Use it to try a change
to `queue_service.scheduling`, and `benchmarks.scheduling` to measure the service.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from benchmarks.simulation.fleet import Fleet, InOrderReplica, Outcome, Replica
from benchmarks.simulation.workloads import (
    Request,
    documents_by_questions,
    least_tokens,
    read_trace,
)

_LOAD = 0.8


def compare(title: str, requests: list[Request]) -> Outcome:
    """Print both sides, and return the one in order of arrival."""
    total, least = sum(r.input_tokens for r in requests), least_tokens(requests)
    print(f"{title}: {len(requests):,} requests, at most {1 - least / total:.1%} reused")
    for name, kind in (("policy", Replica), ("in order", InOrderReplica)):
        o = Fleet(kind).run(requests)
        tokens = f"{1 - o.computed / total:.1%} reused, {o.computed / least:.3f} of the least"
        waits = f"first token p50 {o.wait(50):.2f} s, p99 {o.wait(99):.2f} s"
        print(f"  {name}: {tokens}, {o.seconds:.1f} s, {waits}", flush=True)
    return o


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="a .jsonl.gz file in Mooncake's format")
    parser.add_argument("--lines", type=int, help="use only this many")
    options = parser.parse_args()
    trace = [request for request in read_trace(options.trace, options.lines) if request.path]
    in_order = compare("The trace, all queued", [replace(r, arrives_at=0) for r in trace])
    scale = in_order.seconds / _LOAD / trace[-1].arrives_at
    live = [replace(request, arrives_at=request.arrives_at * scale) for request in trace]
    compare(f"The trace at {_LOAD:.0%} load", live)
    compare("Documents by questions, shuffled", documents_by_questions(400, 10, seed=0))
    compare("Documents by questions, sorted", documents_by_questions(400, 10, seed=None))


if __name__ == "__main__":
    main()
