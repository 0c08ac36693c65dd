"""The peak memory of each process of a `dev`, and of a command beside it. Needs Linux's /proc."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

METHOD = """\
Memory is the kernel's peak resident size (VmHWM) of each process, over all of its lives.
Postgres is its largest process's private memory (RssAnon), sampled. Its shared buffers have a fixed
size and count in the resident size of every backend that touches them, so they have their own row,
which is no process and is not held to the goal.
Kafka is resident size with the Java heap, which is capped at 1 GiB and counts once touched."""
SHARED_BUFFERS = "postgres: shared buffers"

_ACTOR_PIDS = Path(__file__).with_name("chaos") / "actor_pids.py"


def peak_mebibytes(pid: int, figure: str = "VmHWM") -> float:
    found = re.search(rf"{figure}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) / 1024 if found else 0


def actors_of(facts: dict[str, Any]) -> dict[str, int]:
    """The pid of each actor of a `dev` that is ready, by role."""
    with tempfile.TemporaryDirectory() as folder, (peaks := Peaks(Path(folder))).watching(facts):
        for _ in range(300):
            if actors := peaks.actors():
                return actors
            time.sleep(0.1)
    raise SystemExit("Ray does not list its actors.")


class Peaks:
    def __init__(self, folder: Path) -> None:
        self.mebibytes: dict[str, float] = defaultdict(float)
        self._actors_file = folder / "actors.json"
        self._pids: dict[str, int] = {}

    @contextlib.contextmanager
    def watching(self, facts: dict[str, Any]) -> Iterator[None]:
        self._pids = facts["pids"]
        self._actors_file.unlink(missing_ok=True)
        command = [sys.executable, "-P", _ACTOR_PIDS, facts["ray"], self._actors_file]
        environ = os.environ | facts["ray_env"]
        with subprocess.Popen(command, env=environ, stderr=subprocess.DEVNULL) as actor_pids:
            try:
                yield
            finally:
                actor_pids.kill()

    def actors(self) -> dict[str, int]:
        """By role."""
        with contextlib.suppress(FileNotFoundError):
            named = json.loads(self._actors_file.read_bytes())
            return {name.split("-")[0]: pid for name, pid in named.items()}
        return {}

    def sample(self, command_pid: int | None = None) -> None:
        if command_pid:
            self._note("the command", command_pid)
        for role, pid in self.actors().items():
            self._note(f"actor: {role}", pid)
        for name in ("dev", "api", "workers", "kafka"):
            self._note(name, self._pids[name])
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(self._pids["ray"]).children():
                if process.name() in ("gcs_server", "raylet"):
                    self._note(f"ray: {process.name()}", process.pid)
            for process in psutil.Process(self._pids["postgres"]).children():
                self._note("postgres", process.pid, "RssAnon")
                self._note(SHARED_BUFFERS, process.pid, "RssShmem")

    def _note(self, name: str, pid: int, figure: str = "VmHWM") -> None:
        with contextlib.suppress(OSError):
            self.mebibytes[name] = max(self.mebibytes[name], peak_mebibytes(pid, figure))
