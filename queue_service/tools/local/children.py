"""Start the stack's child processes so that all of them can be found and killed later."""

import asyncio
import contextlib
import os
import re
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from queue_service.base import wording
from queue_service.base.event_loop import wait_for
from queue_service.tools.local import StackError, processes, say
from queue_service.tools.local.folder import DataFolder, write_private
from queue_service.tools.local.processes import Run

POLL_SECONDS = 0.1
_EXIT_POLL_SECONDS = 10
TAIL_LINES = 15
_TAIL_BYTES = 1 << 15
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
CLEANUP_NAME = "janitor"  # The cleanup process's name in logs/ and state/run.json.
# -P keeps the working directory off the import path, where a user's folders could shadow ours.
PYTHON = (sys.executable, "-P")

Child = subprocess.Popen[bytes]


@dataclass(frozen=True)
class Command:
    """How to start a child process."""

    arguments: Sequence[str | Path]
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: Path | None = None
    # Lets a download draw its progress on the terminal.
    shows_stderr: bool = False


class Children:
    """The child processes of one run of the stack. Each is known by the name of its log."""

    def __init__(self, folder: DataFolder) -> None:
        self.folder = folder
        # Not in the data folder, since a Unix socket's path is limited to 107 bytes.
        self.scratch = Path(tempfile.mkdtemp(prefix="qs-", dir="/tmp"))
        owner = processes.identify(os.getpid())
        self._run = Run(secrets.token_hex(16), owner, str(self.scratch), str(folder.ready_file))
        self._latest: dict[str, Child] = {}
        self._log_starts: dict[str, int] = {}

    def spawn(self, name: str, command: Command, stdin: int = subprocess.DEVNULL) -> Child:
        with self._open_log(name) as log:
            try:
                child = subprocess.Popen(
                    command.arguments,
                    env={**_inherited(), **command.env, processes.MARK: self._run.mark(name)},
                    cwd=command.cwd,
                    stdin=stdin,
                    stdout=log,
                    stderr=None if command.shows_stderr else log,
                    # Ctrl-C then reaches only the owner, which stops the components in order.
                    start_new_session=True,
                )
            except OSError as error:
                raise StackError(f"Can't run {command.arguments[0]}: {error.strerror}.") from None
        self._latest[name] = child
        self._run.children[name] = processes.identify(child.pid)
        self.save()
        return child

    async def run(self, name: str, command: Command, failure: str) -> None:
        """Run a command to completion. If it fails, raise an error that starts with `failure`."""
        if not await self.succeeds(name, command):
            raise StackError(self.explain(name, failure))

    async def succeeds(self, name: str, command: Command) -> bool:
        child = self.spawn(name, command)
        await until(lambda: child.poll() is not None)
        return child.returncode == 0

    def explain(self, name: str, failure: str) -> str:
        """Return `failure` followed by the last lines of the child's log."""
        quoted = "".join(f"\n  {line}" for line in self.output(name)[-TAIL_LINES:])
        return f"{failure} From {self.folder.log(name)}:{quoted}" if quoted else failure

    def output(self, name: str) -> list[str]:
        """The lines at the end of a child's log, as plain text."""
        path = self.folder.log(name)
        with path.open("rb") as log:
            log.seek(max(self._log_starts[name], path.stat().st_size - _TAIL_BYTES))
            lines = _COLOUR.sub("", log.read().decode(errors="replace")).splitlines()
        # Java's stack frames would crowd out the message above them.
        kept = [line for line in lines if line.strip() and not line.startswith("\tat ")]
        return [wording.printable(line) for line in kept]

    def pids(self, name: str) -> set[int]:
        return {process.pid for process in self._run.members(name)}

    def kill(self, name: str) -> None:
        """Kill a child and everything that it started."""
        self._run.kill(name)
        if child := self._latest.get(name):
            child.poll()

    def save(self) -> None:
        write_private(_record_path(self.folder), self._run.to_json())

    def close(self) -> None:
        self._run.clean_up()
        for child in self._latest.values():
            child.poll()
            if child.stdin:
                child.stdin.close()

    def _open_log(self, name: str) -> IO[bytes]:
        self.folder.rotate_log(name)
        log = self.folder.log(name).open("ab")
        self._log_starts[name] = log.tell()
        return log


@contextlib.contextmanager
def children_of(folder: DataFolder) -> Iterator[Children]:
    """Lock the folder and run children in it. None outlives the block or this process."""
    with folder.held():
        _kill_orphans(folder)
        with contextlib.closing(Children(folder)) as children:
            children.save()
            cleanup = Command([*PYTHON, processes.__file__, _record_path(folder)])
            children.spawn(CLEANUP_NAME, cleanup, stdin=subprocess.PIPE)
            yield children
        _record_path(folder).unlink(missing_ok=True)


async def until(condition: Callable[[], bool]) -> None:
    """Poll until a condition holds. For the state of other processes, which send no events."""
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(POLL_SECONDS)


async def wait_for_exit(pids: Iterable[int]) -> None:
    """Sleep until one of the processes may have ended. Only Linux can tell; elsewhere, poll."""
    loop, ended, seconds = asyncio.get_running_loop(), asyncio.Event(), POLL_SECONDS
    with contextlib.ExitStack() as opened:
        with contextlib.suppress(AttributeError, OSError):
            for pid in pids:
                descriptor = os.pidfd_open(pid)
                opened.callback(os.close, descriptor)
                loop.add_reader(descriptor, ended.set)
                opened.callback(loop.remove_reader, descriptor)
            seconds = _EXIT_POLL_SECONDS
        await wait_for(ended, seconds)


def _record_path(folder: DataFolder) -> Path:
    return folder.subfolder("state") / "run.json"


def _kill_orphans(folder: DataFolder) -> None:
    run = Run.read(_record_path(folder))
    # A live owner means that this folder is a copy of one in use.
    if run is None or processes.is_alive(run.owner):
        return
    if run.members():
        say("Killing the processes that an earlier run left behind")
    run.clean_up()


def _inherited() -> dict[str, str]:
    """The environment, without variables that point at another Postgres, Ray or settings."""
    foreign = ("QS_", "PG", "RAY_ADDRESS", "RAY_AUTH_", "RAY_API_SERVER_ADDRESS", "RAY_REDIS_")
    return {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
