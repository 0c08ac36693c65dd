"""llm-d-async on Redis sorted sets, in front of an HTTP engine that takes no time.

It is a Go program, which must be on PATH already.
"""

import ctypes
import fcntl
import json
import os
import re
import shutil
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

import orjson
from redis import Redis

from benchmarks.compare import servers, workload
from benchmarks.compare.sides import Job, Response, Setup, Side
from benchmarks.compare.workers import ASK_SECONDS, LOAD_SECONDS
from queue_service.protocol.bodies import CHAT
from queue_service.tools.local.ports import HOST

TITLE = "llm-d-async"
_PROGRAM = "llm-d-async"
_RESULTS = "result-list"
_GROUP = 200
_POLL_SECONDS = 0.01

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


class Tuning(NamedTuple):
    queues: int
    """It pops each queue one request at a time, so several are faster."""
    concurrency: int


TUNING = {"rate": Tuning(queues=4, concurrency=64), "delay": Tuning(queues=1, concurrency=8)}


def is_installed() -> bool:
    return sys.platform == "linux" and shutil.which(_PROGRAM) is not None


def describe(job: Job) -> str:
    tuning = TUNING[job]
    return (
        f"llm-d-async {_version()}: {tuning.queues} sorted set(s) polled every millisecond, "
        f"concurrency {tuning.concurrency}, `GOGC=400`, no gate and no cancellation tokens, with "
        "the simulated engine over HTTP. Its Redis writes nothing to disk, and it pops a request "
        "before it sends it, so a crash loses those in flight."
    )


@contextmanager
def start(setup: Setup) -> Iterator[Side]:
    if not is_installed():
        raise SystemExit(f"This side needs Linux, and the program `{_PROGRAM}` on PATH.")
    tuning = TUNING[setup.job]
    queues = [f"requests-{number}" for number in range(tuning.queues)]
    servers.redis_program()  # It may have to be fetched, while there is still a network.
    _keep_only_loopback()
    with (
        servers.redis(setup.folder) as url,
        servers.engine(workload.INSTANT) as engine,
        servers.running(
            _command(url, engine, queues, tuning.concurrency),
            env={"KUBECONFIG": str(_empty_cluster(setup.folder)), "GOGC": "400"},
        ),
        Redis.from_url(url, socket_timeout=2 * ASK_SECONDS) as redis,
    ):
        caller = _Caller(redis, queues)
        caller.ask("Are you up?")
        yield caller


class _Caller:
    def __init__(self, redis: Redis, queues: list[str]) -> None:
        self._redis = redis
        self._queues = queues
        self._numbers = count()

    def load(self, prompts: list[str]) -> None:
        give_up_at = time.monotonic() + LOAD_SECONDS
        self._redis.delete(_RESULTS)
        for turn, start in enumerate(range(0, len(prompts), _GROUP)):
            self._submit(self._queues[turn % len(self._queues)], prompts[start : start + _GROUP])
        while missing := len(prompts) - self._redis.llen(_RESULTS):
            if time.monotonic() > give_up_at:
                raise SystemExit(f"llm-d-async did not finish {missing} requests in time.")
            time.sleep(_POLL_SECONDS)

    def responses(self) -> list[Response]:
        results = [orjson.loads(stored) for stored in self._redis.lrange(_RESULTS, 0, -1)]
        results.sort(key=lambda result: int(result["id"]))
        return [orjson.loads(result["payload"]) for result in results]

    def ask(self, prompt: str) -> Response:
        self._submit(self._queues[0], [prompt])
        if not (popped := self._redis.brpop(_RESULTS, ASK_SECONDS)):
            raise SystemExit(f"llm-d-async gave no result in {ASK_SECONDS} s.")
        return orjson.loads(orjson.loads(popped[1])["payload"])

    def _submit(self, queue: str, prompts: list[str]) -> None:
        """As its Go client does, less the token for cancelling, which costs it three calls."""
        now = int(time.time())
        times = {"created": now, "deadline": now + LOAD_SECONDS}
        requests = (
            {"id": str(next(self._numbers)), "payload": workload.body(prompt)} | times
            for prompt in prompts
        )
        members = (orjson.dumps({"request_kind": "plain", "data": each}) for each in requests)
        self._redis.zadd(queue, dict.fromkeys(members, times["deadline"]))


def _command(url: str, engine: str, queues: list[str], concurrency: int) -> list[str]:
    target = {"igw_base_url": engine.removesuffix("/v1"), "request_path_url": CHAT}
    config = json.dumps([{"queue_name": queue} | target for queue in queues])
    return [
        str(shutil.which(_PROGRAM)),
        "--message-queue-impl=redis-sortedset",
        f"--redis.url={url}",
        f"--redis.ss.queues-config={config}",
        f"--redis.ss.result-queue-name={_RESULTS}",
        "--redis.ss.poll-interval-ms=1",
        "--redis.ss.batch-size=10000",
        f"--concurrency={concurrency}",
        "--metrics-endpoint-auth=false",
        "--v=-1",
    ]


def _empty_cluster(folder: Path) -> Path:
    """It won't start without a kubeconfig, though only the metrics' authentication would use it."""
    config = {
        "clusters": [{"name": "none", "cluster": {"server": f"http://{HOST}:1"}}],
        "contexts": [{"name": "none", "context": {"cluster": "none"}}],
        "current-context": "none",
    }
    path = folder / "kubeconfig"
    path.write_text(json.dumps(config))
    return path


def _keep_only_loopback() -> None:
    """Move this process, for good, into a network of its own, which its children inherit.

    The program's health and metrics servers listen on every interface, and no flag changes that.
    """
    user, group = os.getuid(), os.getgid()
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWUSER | _CLONE_NEWNET):
        cause = os.strerror(ctypes.get_errno())
        raise SystemExit(f"Can't make a network namespace to keep {_PROGRAM} on loopback: {cause}.")
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _version() -> str:
    """Read the version from its log. There is no flag, and a bad URL stops it at once."""
    command = [str(shutil.which(_PROGRAM)), "--redis.url=none"]
    log = subprocess.run(command, env={}, capture_output=True, text=True, timeout=30).stderr
    found = re.search(r'"version": ?"v?([^"]+)"', log)
    return found[1] if found else "of an unknown version"
