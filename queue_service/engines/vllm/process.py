"""The `vllm serve` child: its life, its output, and why it ended."""

import asyncio
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from queue_service.engines.vllm import supervisor
from queue_service.engines.vllm.output import Cause, Censor

_MAX_LINE = 1 << 14
_POLL_SECONDS = 0.02
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")


class VllmProcess:
    """It stays in our process group, which Ray kills when the actor dies."""

    def __init__(self) -> None:
        # A socket's path has room for about 100 bytes, and TMPDIR may take them all.
        short = len(tempfile.gettempdir().encode()) < 60
        self._folder = tempfile.mkdtemp(prefix="qs-", dir=None if short else "/tmp")
        self.socket = str(Path(self._folder, "vllm.sock"))
        self._process: subprocess.Popen[bytes] | None = None
        self._family: list[psutil.Process] = []
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._cause = Cause()
        self._censor: Censor | None = None

    def start(self, command: list[str], environment: dict[str, str]) -> None:
        # -P, or the modules beside the script could shadow others of the same name.
        self._process = subprocess.Popen(
            [sys.executable, "-P", supervisor.__file__, self._folder, *command],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._relay.start()

    def hide_quotations(self) -> None:
        """From now on it has requests, and its errors and crash dumps may quote them."""
        self._censor = Censor()

    def ending(self) -> str | None:
        """How it ended, if it has."""
        status = self._process.poll() if self._process else None
        if status is None:
            return None
        if status in (-signal.SIGKILL, 128 + signal.SIGKILL):
            return "was killed, perhaps for lack of memory"
        return f"exited with status {status}"

    async def cause(self) -> str:
        """What its output gives as the reason for a failed start."""
        if self.ending():
            await asyncio.to_thread(self._relay.join, 2)
        return str(self._cause)

    async def note_family(self) -> None:
        """Remember its processes, for the case that the lifeline itself is killed."""
        if self._process and not self.ending():
            with suppress(psutil.Error):
                parent = psutil.Process(self._process.pid)
                self._family = await asyncio.to_thread(parent.children, recursive=True)

    async def stop(self) -> None:
        try:
            if self._process and self._process.stdin:
                self._process.stdin.close()
                self._process.send_signal(signal.SIGCONT)
                await self._wait(2 * supervisor.GRACE_SECONDS + 1)
                await self.note_family()
                self._kill(self._process)
                await self._wait(1)
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _kill(self, process: "subprocess.Popen[bytes]") -> None:
        process.kill()
        for member in self._family:
            with suppress(psutil.Error):
                member.kill()

    async def _wait(self, seconds: float) -> None:
        for _ in range(int(seconds / _POLL_SECONDS)):
            if self.ending():
                return
            await asyncio.sleep(_POLL_SECONDS)

    def _relay_output(self) -> None:
        assert self._process and self._process.stdout
        with self._process.stdout as output:
            is_new_line = True
            while data := output.readline(_MAX_LINE):
                line = _COLOUR.sub("", data.decode(errors="replace")).rstrip()
                line = _HUB_TOKEN.sub("[token]", line)
                if self._censor is None:
                    self._note(line)
                elif is_new_line and (passed := self._censor.passed(line, time.monotonic())):
                    self._note(passed)
                is_new_line = data.endswith(b"\n")

    def _note(self, line: str) -> None:
        self._cause.note(line)
        # The child would block on a full pipe if a closed log ended this thread.
        with suppress(OSError, ValueError):
            print(line, file=sys.stderr, flush=True)
