"""Find and end the processes of one run of the stack, and never anybody else's.

A pid alone proves nothing, since pids are reused. A process is ours if it has the run's random
mark in its environment, or is a recorded child with the recorded start time. So is whatever
shares a session with such a process, as each child gets a new one, or descends from it: Postgres
and Ray write titles over their children's environments.

Run as a script, this is the janitor: it waits for the stack's owner to die, and cleans up.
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
        return abs(process.create_time() - started) < CLOCK_SLACK_SECONDS and _runs(process)
    except psutil.Error:
        return False


@dataclass
class Run:
    """What it takes to clean up after a run, kept on disk for when its owner can't."""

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
        proven = [process for process in everyone if self._proves(process, child)]
        sessions = {_session(process) for process in proven} - {None, os.getsid(0)}
        found = {process for process in everyone if _session(process) in sessions}
        return found.union(proven, *map(_descendants, proven))

    def kill(self, child: str | None = None) -> None:
        """Kill until none is left: one may fork between the look and the signal."""
        deadline = time.monotonic() + KILL_SECONDS
        doomed = self.members(child)
        with _adopting_orphans():
            while (alive := list(filter(_runs, doomed))) and time.monotonic() < deadline:
                for process in alive:
                    with contextlib.suppress(psutil.Error):
                        process.kill()
                time.sleep(0.02)
                doomed |= self.members(child)
        for process in doomed:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(process.pid, os.WNOHANG)

    def clean_up(self) -> None:
        self.kill()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _proves(self, process: psutil.Process, child: str | None) -> bool:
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
    """So that we can reap them. A container's first process may leave them as zombies."""
    prctl = getattr(ctypes.CDLL(None), "prctl", lambda *_: None)
    prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    try:
        yield
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))


def _runs(process: psutil.Process) -> bool:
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


def _janitor(record: Path) -> None:
    first = Run.read(record)
    sys.stdin.read()  # Only the owner holds the other end.
    if first is None or first.token != os.environ[MARK].partition("/")[0]:
        return
    latest = Run.read(record)
    run = latest if latest and latest.token == first.token else first
    Path(run.ready_file).unlink(missing_ok=True)
    run.clean_up()


if __name__ == "__main__":
    _janitor(Path(sys.argv[1]))
