"""Celery, with Redis as its broker and result backend. As a program, this is one of its workers."""

import json
import os
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.metadata import version
from typing import Any, NamedTuple

from celery import Celery, signals
from celery.exceptions import SecurityWarning
from celery.result import denied_join_result

from benchmarks.compare import servers, workers, workload
from benchmarks.compare.sides import Job, Response, Setup, Side

TITLE = "Celery"
_TASK = "answer"
_POLL_SECONDS = 0.01


class Tuning(NamedTuple):
    processes: int
    prefetch: int
    protocol: int


TUNING = {
    "rate": Tuning(processes=2, prefetch=4, protocol=2),
    "delay": Tuning(processes=1, prefetch=4, protocol=2),
}


def describe(job: Job) -> str:
    tuning = TUNING[job]
    return (
        f"Celery {version('celery')} with hiredis: {tuning.processes} `solo` worker(s), prefetch "
        f"{tuning.prefetch}, late acks, msgpack, task protocol {tuning.protocol}, and no gossip, "
        "mingle, heartbeats or events. Each request is one task, bulk submits are pipelined, and "
        "one Redis that writes nothing to disk is both broker and result backend."
    )


@contextmanager
def start(setup: Setup) -> Iterator[Side]:
    tuning = TUNING[setup.job]
    with (
        servers.redis(setup.folder) as url,
        workers.running(__name__, tuning.processes, url, json.dumps(tuning)),
        closing(_app(url, tuning)) as app,
    ):
        yield _Caller(app)


def _app(url: str, tuning: Tuning) -> Celery:
    """The results have a database to themselves, so that its size is their count."""
    app = Celery(broker=f"{url}/0", backend=f"{url}/1")
    app.conf.update(
        task_acks_late=True,
        task_reject_on_worker_lost=True,
        task_protocol=tuning.protocol,
        task_serializer="msgpack",
        result_serializer="msgpack",
        accept_content=["msgpack"],
        result_expires=None,
        broker_transport_options={"priority_steps": [0]},
        worker_prefetch_multiplier=tuning.prefetch,
        worker_disable_rate_limits=True,
        worker_enable_remote_control=False,
    )
    app.task(name=_TASK, typing=False)(workload.answer)
    return app


class _Caller:
    def __init__(self, app: Celery) -> None:
        self._app = app
        self._ids: list[str] = []

    def load(self, prompts: list[str]) -> None:
        give_up_at = time.monotonic() + workers.LOAD_SECONDS
        results = self._app.backend.client
        expected = results.dbsize() + len(prompts)
        # A caller that may join its results subscribes to each one's channel as it submits.
        with denied_join_result(), self._app.producer_or_acquire() as producer, producer.batch(100):
            self._ids = [self._send(prompt, producer=producer).id for prompt in prompts]
        while (stored := results.dbsize()) < expected:
            if time.monotonic() > give_up_at:
                raise SystemExit(f"Celery did not finish {expected - stored} tasks in time.")
            time.sleep(_POLL_SECONDS)

    def responses(self) -> list[Response]:
        backend = self._app.backend
        stored = backend.mget([backend.get_key_for_task(task) for task in self._ids])
        return [backend.decode_result(each)["result"] for each in stored]

    def ask(self, prompt: str) -> Response:
        return self._send(prompt).get(timeout=workers.ASK_SECONDS)

    def _send(self, prompt: str, **options: Any) -> Any:
        """Without `argsrepr` it would also format the body for its logs, and send that too."""
        body = workload.body(prompt)
        return self._app.send_task(_TASK, [body], argsrepr="", kwargsrepr="", **options)


def _work(url: str, tuning: Tuning) -> None:
    signals.worker_ready.connect(lambda **_: workers.announce(), weak=False)
    options = ["--pool=solo", "--concurrency=1"]  # A task this short gains nothing by a pool.
    options += ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    _app(url, tuning).worker_main(["--quiet", "worker", f"--hostname={os.getpid()}", *options])


if __name__ == "__main__":
    warnings.simplefilter("ignore", SecurityWarning)  # About running as root, as in a container.
    _work(sys.argv[1], Tuning(*json.loads(sys.argv[2])))
