"""The child process that connects to Ray for `doctor`, and prints one line per finding."""

import logging
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, zip_longest
from typing import Any

import orjson

from queue_service.settings import Settings
from queue_service.tools.doctor import node_probe, pools
from queue_service.tools.doctor.findings import Finding, crashed, failed, ok
from queue_service.tools.doctor.pools import ClusterNodes, Reports

MARK = b"finding: "
MAX_PROBED_NODES = 64
_PROBE_SECONDS = 25

NodeReader = Callable[[Settings], ClusterNodes]
"""Lists the cluster's nodes. It is called in a process that has connected to Ray."""


def main() -> None:
    try:
        for finding in _check(*pickle.load(sys.stdin.buffer)):
            _print(finding)
    except Exception as error:
        _print(crashed("ray.nodes", error))


def _print(finding: Finding) -> None:
    sys.stdout.buffer.write(b"\n" + MARK + orjson.dumps(finding) + b"\n")
    sys.stdout.buffer.flush()


def _check(address: str, settings: Settings, read_nodes: NodeReader) -> Iterator[Finding]:
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:  # Ray's errors have no common base.
        yield _connect_failure(address, error)
        return
    cluster = read_nodes(settings)
    yield ok("ray", f"Joined Ray {ray.__version__} at {address}. Nodes: {len(cluster.names)}.")
    yield from pools.check_placement(settings, cluster)
    yield from pools.check_nodes(settings, cluster, _probe(settings, cluster))


def _connect_failure(address: str, error: Exception) -> Finding:
    cause = " ".join(str(error).split())[:300]
    if "token" in cause.lower() or "Authentication" in type(error).__name__:
        remedy = (
            "Set RAY_AUTH_MODE to match the cluster, and put its token in RAY_AUTH_TOKEN or "
            "RAY_AUTH_TOKEN_PATH."
        )
        return failed("ray", f"The token for Ray at {address} is missing or wrong.", remedy)
    remedy = "Run `doctor`, like `workers`, on a node of the cluster, with its Ray and Python."
    return failed("ray", f"Can't join Ray at {address}: {cause}", remedy)


def _probe(settings: Settings, cluster: ClusterNodes) -> Reports:
    import ray
    from ray.cloudpickle import register_pickle_by_value
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # A node that lacks this package must still be able to say so.
    register_pickle_by_value(node_probe)  # type: ignore[no-untyped-call]
    task: Any = ray.remote(num_cpus=0, max_retries=0)(node_probe.find_all)
    # Interleave the pools, so that a large one can't crowd out a small one.
    interleaved = chain.from_iterable(zip_longest(cluster.plain, *(p.nodes for p in cluster.pools)))
    nodes = list(dict.fromkeys(filter(None, interleaved)))[:MAX_PROBED_NODES]
    needs = pools.all_needs(settings)
    calls = {
        node: task.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)
        ).remote(needs)
        for node in nodes
    }
    ray.wait(list(calls.values()), num_returns=len(calls), timeout=_PROBE_SECONDS)
    reports: Reports = dict.fromkeys(calls)
    for node, call in calls.items():
        with suppress(ray.exceptions.RayError):
            reports[node] = ray.get(call, timeout=0)
    return reports
