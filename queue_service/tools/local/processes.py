"""Find and kill the processes of one run of the stack, and never any others.

A pid alone proves nothing, since pids are reused. A process is ours if its environment has the
run's random token, or if it is a recorded child with the recorded start time. Processes that share
its session (each child gets a new one) or descend from it are ours too. That rule is needed because
Postgres and Ray overwrite their children's environments with process titles.

Run as a script, this is the cleanup process: it waits for the stack's owner to die, then kills what
is left.
"""

import contextlib
import ctypes
import json
import os
import shutil
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import psutil

MARK = "QUEUE_SERVICE_CHILD"
KILL_SECONDS = 10
PR_SET_CHILD_SUBREAPER = 36
# Start times follow the wall clock, which may be adjusted between two readings.
CLOCK_SLACK_SECONDS = 1.5

Identity = tuple[int, float]


def identify(pid: int) -> Identity:
    return pid, psutil.Process(pid).create_time()


def is_alive(identity: Identity) -> bool:
    pid, started = identity
    try:
        process = psutil.Process(pid)
        return abs(process.create_time() - started) < CLOCK_SLACK_SECONDS and _is_running(process)
    except psutil.Error:
        return False


@dataclass
class Run:
    """The record needed to clean up after a run. It is kept on disk in case the owner dies."""

    token: str
    owner: Identity
    scratch: str
    ready_file: str
    children: dict[str, Identity] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        try:
            return cls(**json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def mark(self, child: str) -> str:
        return f"{self.token}/{child}"

    def members(self, child: str | None = None) -> set[psutil.Process]:
        """The processes of one child, or of them all, zombies included."""
        everyone = [process for process in psutil.process_iter() if process.pid != os.getpid()]
        ours = [process for process in everyone if self._is_ours(process, child)]
        sessions = {_session(process) for process in ours} - {None, os.getsid(0)}
        found = {process for process in everyone if _session(process) in sessions}
        return found.union(ours, *map(_descendants, ours))

    def kill(self, child: str | None = None) -> None:
        """Kill repeatedly until none is left, since a process may fork just before its signal."""
        deadline = time.monotonic() + KILL_SECONDS
        targets = self.members(child)
        with _adopting_orphans():
            while (alive := list(filter(_is_running, targets))) and time.monotonic() < deadline:
                for process in alive:
                    with contextlib.suppress(psutil.Error):
                        process.kill()
                time.sleep(0.02)
                targets |= self.members(child)
        for process in targets:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(process.pid, os.WNOHANG)

    def clean_up(self) -> None:
        self.kill()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _is_ours(self, process: psutil.Process, child: str | None) -> bool:
        for name, identity in self.children.items():
            if child in (name, None) and identity[0] == process.pid and is_alive(identity):
                return True
        try:
            token, _, name = process.environ().get(MARK, "").partition("/")
        except (psutil.Error, OSError):
            return False
        return token == self.token and child in (name, None)


@contextlib.contextmanager
def _adopting_orphans() -> Iterator[None]:
    """Become a subreaper, since a container's init process may leave orphans as zombies."""
    prctl = getattr(ctypes.CDLL(None), "prctl", lambda *_: None)
    prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    try:
        yield
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))


def _is_running(process: psutil.Process) -> bool:
    try:
        # A zombie's other threads may still hold its ports and locks.
        is_zombie = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return process.is_running() and not is_zombie
    except psutil.Error:
        return False


def _session(process: psutil.Process) -> int | None:
    try:
        return os.getsid(process.pid)
    except OSError:
        return None


def _descendants(process: psutil.Process) -> Iterator[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        yield from process.children(recursive=True)


def _clean_up_after_owner(record: Path) -> None:
    first = Run.read(record)
    sys.stdin.read()  # Returns when the owner dies, as only it holds the pipe's other end.
    if first is None or first.token != os.environ[MARK].partition("/")[0]:
        return
    latest = Run.read(record)
    run = latest if latest and latest.token == first.token else first
    Path(run.ready_file).unlink(missing_ok=True)
    run.clean_up()


if __name__ == "__main__":
    _clean_up_after_owner(Path(sys.argv[1]))
