"""Ray Data's HTTP processor, set up to keep the engine full.

It awaits the rows of a batch one after the other, so each row is a batch here. The batches of one
block overlap, but only four unless an environment variable says more. An actor takes one block at
a time and waits for its slowest row, unless the stage is given a pool that allows more.

Small blocks matter too: a block of one-row batches is slow to store, and only the last block's
storing leaves the engine idle.
"""

import importlib
import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from types import FrameType
from typing import Any

from benchmarks.compare import workload
from benchmarks.compare.sides import Job, Response, Setup, Side, ray_cluster

TITLE = "Ray Data"
_BLOCK_ROWS = 64
_BLOCKS_AT_ONCE = 40
"""A block lasts four times as long as its mean row, so 16 would only just fill 256 slots."""
_OVERLAP = "RAY_DATA_DEFAULT_ASYNC_BATCH_UDF_MAX_CONCURRENCY"
_CPUS = 9
"""Ray keeps an idle worker for each. Its own actors and the warm-up's use up four."""
_START_SECONDS = 120
_LOAD_SECONDS = 600


def describe(job: Job) -> str:
    return (
        f"Ray {version('ray')}, `HttpRequestProcessorConfig` with `batch_size=1`, blocks of "
        f"{_BLOCK_ROWS} rows, `{_OVERLAP}={_BLOCK_ROWS}` and one actor whose stage is given "
        f"`max_concurrent_calls_per_actor={_BLOCKS_AT_ONCE}`. Results are materialised, and the "
        "time includes the actor's start, which every run has."
    )


@contextmanager
def start(setup: Setup) -> Iterator[Side]:
    with ray_cluster.joined(setup.folder, _CPUS, {_OVERLAP: str(_BLOCK_ROWS)}):
        from ray.data import ActorPoolStrategy

        processor = _processor(setup)
        stage = processor.get_stage_by_name("HttpRequestStage")
        stage.map_batches_kwargs["compute"] = ActorPoolStrategy(
            size=1, max_concurrent_calls_per_actor=_BLOCKS_AT_ONCE, enable_true_multi_threading=True
        )
        _warm_workers()
        yield _Pipeline(processor)


def _warm_workers() -> None:
    """Each run starts an actor of its own, which is quick only in a warm worker."""
    import ray

    @ray.remote
    def import_all() -> int:
        importlib.import_module("ray.llm._internal.batch.stages.http_request_stage")
        time.sleep(1)  # Or one worker would take them all.
        return os.getpid()

    with _deadline(_START_SECONDS):
        while len(set(ray.get([import_all.remote() for _ in range(_CPUS)]))) < _CPUS:
            pass


def _processor(setup: Setup) -> Any:
    from ray.data import DataContext
    from ray.data.llm import HttpRequestProcessorConfig, build_processor

    if setup.engine is None:
        raise SystemExit("Ray Data has only the job `tokens`.")
    DataContext.get_current().enable_progress_bars = False
    return build_processor(
        HttpRequestProcessorConfig(url=f"{setup.engine}/chat/completions", batch_size=1),
        postprocess=lambda row: {"place": row["place"], "response": row["http_response"]},
    )


class _Pipeline:
    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._results: Any = None

    def load(self, prompts: list[str]) -> None:
        from ray.data import from_items

        rows = [{"place": n, "payload": workload.body(p)} for n, p in enumerate(prompts)]
        blocks = math.ceil(len(rows) / _BLOCK_ROWS)
        with _deadline(_LOAD_SECONDS):
            dataset = from_items(rows, override_num_blocks=blocks)
            self._results = self._processor(dataset).materialize()

    def responses(self) -> list[Response]:
        rows = sorted(self._results.take_all(), key=lambda row: row["place"])
        return [row["response"] for row in rows]

    def ask(self, prompt: str) -> Response:
        self.load([prompt])
        return self.responses()[0]


@contextmanager
def _deadline(seconds: int) -> Iterator[None]:
    """`materialize` takes no timeout."""

    def give_up(number: int, frame: FrameType | None) -> None:
        raise SystemExit(f"Ray Data did not finish within {seconds} s.")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
