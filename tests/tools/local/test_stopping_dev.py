"""However `dev` stops, it leaves no process running and loses no data."""

import signal

import psutil
import pytest

from queue_service import Client
from queue_service.tools.local import StackError
from queue_service.tools.local.stack import running_stack
from tests.support.dev_process import Dev, eventually

pytestmark = pytest.mark.long

ONE_BROKEN = """
default_model: chat
models:
  - {name: chat, engine: {type: simulated}}
  - {name: broken, engine: {type: simulated, args: {faults: {start_error: no memory today}}}}
"""


@pytest.mark.timeout(300)
def test_after_a_crash_the_next_dev_ends_the_orphans_and_has_the_data(tmp_path):
    data = tmp_path / "data"
    with Dev(tmp_path, data) as first:
        with Client(first.ready()["url"]) as client:
            done = client.submit("Before the crash", max_tokens=8)
            text = done.result(timeout=60).text
            accepted = client.submit("At the crash", max_tokens=8)
        # No process gets to run again, so to the data this is a kill -9 of everything.
        first.signal_everything(signal.SIGSTOP)
        children = psutil.Process(first.process.pid).children()
        next(c for c in children if "processes.py" in " ".join(c.cmdline())).kill()
        first.process.kill()
        assert len(first.family()) > 3

        with Dev(tmp_path, data, ONE_BROKEN) as second:
            second.wait_for(lambda: "Starting" in second.output)
            assert first.family() == set()
            assert second.facts is None or second.facts["pids"]["dev"] == second.process.pid
            with Client(second.ready()["url"]) as client:
                assert client.get(done.id).result(timeout=60).text == text
                assert client.get(accepted.id).result(timeout=60).text
            assert "'broken' can't run" in second.output
            assert "no memory today" in second.output

            assert second.interrupt(signal.SIGINT) == 0
            assert second.family() == set()
            assert second.facts is None
            assert "database system is shut down" in (data / "logs/postgres.log").read_text()


@pytest.mark.parametrize(
    ("moment", "signals"),
    [
        ("logs/postgres.log", [signal.SIGHUP]),
        ("kafka/data", [signal.SIGINT, signal.SIGINT]),
        ("logs/workers.log", [signal.SIGTERM, signal.SIGINT]),
    ],
)
def test_a_signal_during_the_start_stops_it_cleanly(tmp_path, moment, signals):
    with Dev(tmp_path, tmp_path / "data") as dev:
        dev.wait_for((dev.data / moment).exists)
        assert dev.interrupt(*signals) == 0
        assert dev.family() == set()
        assert dev.facts is None
        assert "Traceback" not in dev.output


def test_a_job_with_no_model_that_can_run_fails_and_leaves_nothing(tmp_path, capfd):
    config = tmp_path / "settings.yaml"
    config.write_text("{auth: keys, models: [{name: chat, weights: /no/such/folder}]}")
    before = set(psutil.Process().children(recursive=True))
    with (
        pytest.raises(StackError, match="No model can run"),
        running_stack(config, tmp_path / "data", None),
    ):
        pass
    new = set(psutil.Process().children()) - before
    assert new == set()
    assert capfd.readouterr().err.count("/no/such/folder") == 1


def test_a_second_signal_cuts_the_drain_short(tmp_path):
    patient = "{workers: {drain: 1h}, models: [{name: chat, engine: {type: simulated}}]}"
    with Dev(tmp_path, tmp_path / "data", patient) as dev:
        with Client(dev.ready()["url"]) as client:
            endless = client.submit("Go on", max_tokens=100_000, ignore_eos=True)
            eventually(lambda: endless.status().status == "running")
        dev.process.terminate()
        dev.wait_for(lambda: "draining" in (dev.data / "logs/workers.log").read_text())
        assert dev.interrupt(signal.SIGINT) == 0
        assert dev.family() == set()
