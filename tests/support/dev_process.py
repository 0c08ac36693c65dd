"""Run `queue-service dev` as a user would, and watch it from outside."""

import contextlib
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import uuid

import psutil

from tests.support import service

SERVICE = [sys.executable, "-P", "-m", "queue_service"]
SIMULATED = "models: [{name: chat, engine: {type: simulated, args: {token_seconds: 0}}}]"
# So that a test run that is killed leaves no stack behind.
TIED_TO_US = ["setpriv", "--pdeathsig=TERM"] if shutil.which("setpriv") else []
TAG = "TEST_DEV_TAG"


eventually = functools.partial(service.eventually, seconds=300)


def runs(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Dev:
    """A `queue-service dev` process. Leaving the block kills everything that it started."""

    def __init__(self, work, data, settings=SIMULATED, *, port=0, under=(), env=None):
        self.data = data
        self._tag = uuid.uuid4().hex
        self._output = work / f"dev-{self._tag}.log"
        self._seen = set()
        arguments = [*TIED_TO_US, *under, *SERVICE, "dev", "--data-dir", data, "--port", str(port)]
        if settings:
            (work / "settings.yaml").write_text(settings)
            arguments += ["--config", work / "settings.yaml"]
        with self._output.open("wb") as output:
            self.process = subprocess.Popen(
                arguments,
                env=os.environ | (env or {}) | {TAG: self._tag},
                cwd=work,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.terminate()
            self.process.wait(40)
        while self.family():
            self.signal_everything(signal.SIGKILL)
        self.process.wait()
        print(self.output)

    @property
    def output(self):
        return self._output.read_text()

    @property
    def facts(self):
        with contextlib.suppress(FileNotFoundError):
            return json.loads((self.data / "dev.json").read_text())
        return None

    def wait_for(self, condition):
        def check_while_running():
            assert self.process.poll() is None, self.output
            return condition()

        return eventually(check_while_running)

    def ready(self):
        self.wait_for(lambda: "Ready at" in self.output)
        return self.facts

    def family(self):
        """Every live process that came from this `dev`, found without its own bookkeeping."""
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(TAG) == self._tag:
                    self._seen.update([process, *process.children(recursive=True)])
        return {process for process in self._seen if runs(process)}

    def interrupt(self, *signals):
        """Signal the process group, as a terminal does, and return the exit status."""
        self.family()
        for number in signals:
            os.killpg(self.process.pid, number)
        return self.process.wait(60)

    def signal_everything(self, number):
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
