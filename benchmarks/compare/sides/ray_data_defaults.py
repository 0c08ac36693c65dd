"""Ray Data's HTTP processor as its documentation's example sets it up.

That sends about one request at a time, which takes some 5 s each: ask it for a dozen.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from benchmarks.compare.sides import Job, Setup, Side, ray_cluster
from benchmarks.compare.sides.ray_data import Pipeline, http_processor

TITLE = "Ray Data, as in its example"


def describe(job: Job) -> str:
    return (
        f"Ray {version('ray')}, `HttpRequestProcessorConfig` with `concurrency=1` and all else at "
        "its default. Results are materialised in the object store."
    )


@contextmanager
def start(setup: Setup) -> Iterator[Side]:
    with ray_cluster.joined(setup.folder, max(2, os.cpu_count() or 2), {}):
        yield Pipeline(http_processor(setup, concurrency=1))
