"""Ray Serve's asynchronous inference: a Celery worker with a pool of threads, inside a replica."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any, NamedTuple

import orjson
import urllib3
from celery import Celery

from benchmarks.compare import servers, workload
from benchmarks.compare.sides import Job, Response, Setup, Side, ray_cluster
from queue_service.tools.local.ports import HOST

TITLE = "Ray Serve"


class _Size(NamedTuple):
    replicas: int
    threads: int


_SIZES: dict[Job, _Size] = {
    # More threads than slots, so that the next request already waits in the engine.
    "tokens": _Size(1, workload.ACCELERATOR.slots * 5 // 4),
    "delay": _Size(1, 1),
    "rate": _Size(1, 1),
}
_CELERY = {
    # A pool of threads acknowledges only when the worker's loop next wakes, so a worker at its
    # prefetch limit stands still for a second or two. This lifts the limit.
    "worker_prefetch_multiplier": 0,
}
_TASK = "answer"
_ANSWER_SECONDS, _LOAD_SECONDS = 300, 600
_POLL_SECONDS, _POLL_KEYS = 0.005, 50


def describe(job: Job) -> str:
    replicas, threads = _SIZES[job]
    waiting = " The caller waits on Celery's result channel." if job == "delay" else ""
    return (
        f"Ray {version('ray')}, `task_consumer` on Celery {version('celery')} and a Redis that "
        f"keeps nothing on disk, with `num_replicas={replicas}`, `max_ongoing_requests={threads}`, "
        f"no prefetch limit and no proxy.{waiting}"
    )


@contextmanager
def start(setup: Setup) -> Iterator[Side]:
    with servers.redis(setup.folder) as redis, ray_cluster.joined(setup.folder, 2, {}):
        from ray import serve
        from ray.serve.task_consumer import instantiate_adapter_from_config

        config = _config(redis)
        quiet = {"log_level": logging.WARNING}
        serve.start(proxy_location="Disabled", logging_config=quiet)
        serve.run(_application(config, setup), route_prefix=None, logging_config=quiet)
        side = _Producer(instantiate_adapter_from_config(config), redis)
        side.load([""])
        yield side


def _config(redis: str) -> Any:
    from ray.serve.schema import CeleryAdapterConfig, TaskProcessorConfig

    adapter = CeleryAdapterConfig(broker_url=redis, backend_url=redis, app_custom_config=_CELERY)
    return TaskProcessorConfig(queue_name="requests", adapter_config=adapter)


def _application(config: Any, setup: Setup) -> Any:
    from ray import serve
    from ray.serve.task_consumer import task_consumer, task_handler

    replicas, threads = _SIZES[setup.job]

    @serve.deployment(num_replicas=replicas, max_ongoing_requests=threads)
    @task_consumer(task_processor_config=config)
    class Consumer:
        def __init__(self, engine: str | None) -> None:
            _keep_replica_on_loopback()
            self._url = engine and f"{engine}/chat/completions"
            self._http = urllib3.PoolManager(maxsize=threads, timeout=_ANSWER_SECONDS)

        @task_handler(name=_TASK)
        def answer(self, body: dict[str, Any]) -> Response:
            if self._url is None:
                return workload.answer(body)
            return orjson.loads(self._http.request("POST", self._url, json=body).data)

    return Consumer.bind(setup.engine)


def _keep_replica_on_loopback() -> None:
    """A replica is about to listen for other replicas on every address. No setting narrows that."""
    from ray.serve._private import replica

    listen = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: listen(server, f"{HOST}:0")


class _Producer:
    """The adapter can only poll for one result at a time, so results are read with Celery."""

    def __init__(self, adapter: Any, redis: str) -> None:
        self._adapter = adapter
        self._celery = Celery(backend=redis, broker=redis, set_as_current=False)
        self._ids: list[str] = []

    def load(self, prompts: list[str]) -> None:
        give_up_at, backend = time.monotonic() + _LOAD_SECONDS, self._celery.backend
        self._ids = [self._submit(prompt) for prompt in prompts]
        for first in range(0, len(self._ids), _POLL_KEYS):
            keys = [backend.get_key_for_task(id) for id in self._ids[first : first + _POLL_KEYS]]
            while backend.client.exists(*keys) < len(keys):
                if time.monotonic() > give_up_at:
                    raise SystemExit(f"Ray Serve did not finish within {_LOAD_SECONDS} s.")
                time.sleep(_POLL_SECONDS)

    def responses(self) -> list[Response]:
        return [self._result(task_id) for task_id in self._ids]

    def ask(self, prompt: str) -> Response:
        return self._result(self._submit(prompt))

    def _submit(self, prompt: str) -> str:
        return str(self._adapter.enqueue_task_sync(_TASK, args=[workload.body(prompt)]).id)

    def _result(self, task_id: str) -> Response:
        response: Response = self._celery.AsyncResult(task_id).get(timeout=_ANSWER_SECONDS)
        return response
