"""Run a command, and end it with all its descendants once standard input closes.

Usage: supervisor.py SCRATCH_FOLDER COMMAND...

The parent holds the other end of that pipe, so the kernel closes it however the parent dies.
Without this, a killed replica could leave vLLM's engine core holding the accelerator. It runs as a
script, and imports nothing from this project.
"""

import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

GRACE_SECONDS = 10
_POLL_SECONDS = 0.05
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def main(scratch: str, command: list[str]) -> int:
    # Orphaned descendants are then reparented to this process, so it can still find them.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    # If this process is stopped when its parent dies, wake it so that it sees the pipe close.
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda caught, _: signals.append(caught))
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, preexec_fn=_die_with_parent)
        while child.poll() is None and not signals and not _input_closed():
            pass
        return _terminate(child)
    except OSError as error:
        print(f"error: can't run {command[0]}: {error.strerror}", flush=True)
        return 127
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _is_frozen(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() == psutil.STATUS_STOPPED
    return False


def _input_closed() -> bool:
    return bool(select.select([0], [], [], _POLL_SECONDS)[0]) and not os.read(0, 1)


def _terminate(child: "subprocess.Popen[bytes]") -> int:
    descendants = psutil.Process().children(recursive=True)
    child.terminate()
    with suppress(subprocess.TimeoutExpired):
        child.wait(0 if any(map(_is_frozen, descendants)) else GRACE_SECONDS)
    for process in {*descendants, *psutil.Process().children(recursive=True)}:
        with suppress(psutil.Error):
            process.kill()
    status = child.wait()
    # The accelerator is free only after they have all exited.
    psutil.wait_procs(psutil.Process().children(), timeout=GRACE_SECONDS)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
