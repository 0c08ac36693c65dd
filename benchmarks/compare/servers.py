"""The servers that several sides need, each on loopback and for the length of a `with`."""

import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.compare.workload import MODEL
from queue_service.settings.engines import SimulatedArgs
from queue_service.tools.local import ports
from queue_service.tools.local.ports import HOST

_START_SECONDS = 30


@contextmanager
def running(command: Sequence[str | Path], **options: Any) -> Iterator["subprocess.Popen[Any]"]:
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()


@contextmanager
def engine(args: SimulatedArgs) -> Iterator[str]:
    """The base URL of a simulated engine behind vLLM's HTTP interface."""
    command = [sys.executable, "-P", "-m", "queue_service.engines.simulated.server"]
    command += [f"--model={MODEL}", f"--args={args.model_dump_json()}"]
    with running(command, stdout=subprocess.PIPE, text=True) as server:
        yield server.stdout.readline().strip()


@contextmanager
def redis(folder: Path) -> Iterator[str]:
    """The URL of a Redis that keeps nothing on disk, which is its fastest setting."""
    port = free_port()
    command = [redis_program(), "--bind", HOST, "--port", str(port), "--save", "", "--dir", folder]
    with running(command, stdout=subprocess.DEVNULL):
        give_up_at = time.monotonic() + _START_SECONDS
        while not ports.is_listening(port):
            if time.monotonic() > give_up_at:
                raise SystemExit("Redis did not start.")
            time.sleep(0.02)
        yield f"redis://{HOST}:{port}"


def redis_program() -> str:
    if found := shutil.which("redis-server"):
        return found
    command = [sys.executable, "-P", "-m", "queue_service.tools.local.conda", "redis-server"]
    return f"{subprocess.check_output(command, text=True).strip()}/redis-server"


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])
