"""Start and stop the `vllm serve` child process, and relay its output."""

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
from functools import partial
from pathlib import Path

import psutil

from queue_service.base.threads import in_daemon_thread
from queue_service.engines.vllm import supervisor
from queue_service.engines.vllm.output import FailureCause, LogRedactor

_MAX_LINE = 1 << 14
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")


class VllmProcess:
    """vLLM under `supervisor.py`, in our process group, which Ray kills when the actor dies."""

    def __init__(self) -> None:
        # A socket's path is limited to about 100 bytes, and TMPDIR may be too long.
        short = len(tempfile.gettempdir().encode()) < 60
        self._folder = tempfile.mkdtemp(prefix="qs-", dir=None if short else "/tmp")
        self.socket = str(Path(self._folder, "vllm.sock"))
        self._process: subprocess.Popen[bytes] | None = None
        self._descendants: list[psutil.Process] = []
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._cause = FailureCause()
        self._redactor: LogRedactor | None = None

    def start(self, command: list[str], environment: dict[str, str]) -> None:
        # -P stops the script's sibling modules from shadowing others of the same name.
        self._process = subprocess.Popen(
            [sys.executable, "-P", supervisor.__file__, self._folder, *command],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._relay.start()

    def start_redacting(self) -> None:
        """Call this before sending requests, because errors and crash dumps may quote them."""
        self._redactor = LogRedactor()

    def exit_reason(self) -> str | None:
        """Describe how the process exited, or return None if it is still running."""
        status = self._process.poll() if self._process else None
        if status is None:
            return None
        if status in (-signal.SIGKILL, 128 + signal.SIGKILL):
            return "was killed, perhaps for lack of memory"
        return f"exited with status {status}"

    async def cause(self) -> str:
        """Return the reason for a failed start, as found in the output."""
        if self.exit_reason():
            await asyncio.to_thread(self._relay.join, 2)
        return str(self._cause)

    async def record_descendants(self) -> None:
        """Record vLLM's processes, so that `stop` can kill them even if the supervisor dies."""
        if self._process and not self.exit_reason():
            with suppress(psutil.Error):
                parent = psutil.Process(self._process.pid)
                self._descendants = await asyncio.to_thread(parent.children, recursive=True)

    async def stop(self) -> None:
        try:
            if self._process and self._process.stdin:
                self._process.stdin.close()
                self._process.send_signal(signal.SIGCONT)
                await self._wait(2 * supervisor.GRACE_SECONDS + 1)
                await self.record_descendants()
                self._kill(self._process)
                await self._wait(1)
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _kill(self, process: "subprocess.Popen[bytes]") -> None:
        process.kill()
        for descendant in self._descendants:
            with suppress(psutil.Error):
                descendant.kill()

    async def _wait(self, seconds: float) -> None:
        assert self._process
        with suppress(subprocess.TimeoutExpired):
            await in_daemon_thread(partial(self._process.wait, seconds))

    def _relay_output(self) -> None:
        assert self._process and self._process.stdout
        with self._process.stdout as output:
            is_new_line = True
            while data := output.readline(_MAX_LINE):
                line = _COLOUR.sub("", data.decode(errors="replace")).rstrip()
                line = _HUB_TOKEN.sub("[token]", line)
                if self._redactor is None:
                    self._log_line(line)
                elif is_new_line and (safe := self._redactor.redact(line, time.monotonic())):
                    self._log_line(safe)
                is_new_line = data.endswith(b"\n")

    def _log_line(self, line: str) -> None:
        self._cause.add_line(line)
        # If a closed stderr ended this thread, the child would block on a full pipe.
        with suppress(OSError, ValueError):
            print(line, file=sys.stderr, flush=True)
