"""These tests share one `dev` with keys, in a folder with an awkward name.

The last one kills it.
"""

import json
import os
import re
import shlex
import signal
import socket
import stat
import subprocess

import httpx
import psutil
import pytest

from queue_service import Client
from queue_service.tools.local.api_key import read_own_key
from queue_service.tools.local.folder import DataFolder
from queue_service.tools.local.stack import running_stack
from tests.support import leaks
from tests.support.dev_process import SERVICE, Dev, eventually, runs

pytestmark = [pytest.mark.long, pytest.mark.timeout(300)]

ADDRESSES = ["url", "kafka", "postgres", "ray"]


@pytest.fixture(scope="module")
def dev(tmp_path_factory):
    work = tmp_path_factory.mktemp("dev")
    data = work / ("long-" * 30) / "dätä, 日本 #1"
    with leaks.echoing_engine() as url, Dev(work, data, json.dumps(leaks.settings(url))) as dev:
        dev.ready()
        # Found by its settings file alone, which names no Postgres.
        create = [*SERVICE, "keys", "create", "support", "--config", work / "settings.yaml"]
        dev.key = subprocess.check_output(create, text=True).strip()
        yield dev


def answer(dev):
    with Client(dev.facts["url"], dev.key) as client:
        return client.submit(leaks.MARK, max_tokens=8).result(timeout=90).text


def test_the_lines_to_try_make_a_key_and_run_a_request(dev):
    make_key, submit, wait = re.findall(r"(?m)^  ((?:export|curl) .*)", dev.output)

    def shell(line):
        return json.loads(subprocess.check_output(f"{make_key}\n{line}", shell=True))

    request_id = shell(submit)["id"]
    assert shell(wait.replace("/ID?", f"/{request_id}?"))["status"] == "succeeded"
    assert httpx.get(f"{dev.facts['url']}/v1/requests/{request_id}").status_code == 401


def test_doctor_finds_the_stack_and_reports_no_failure(dev):
    command = [*SERVICE, "doctor", "--json", "--data-dir", dev.data]
    checks = json.loads(subprocess.run(command, capture_output=True).stdout)["checks"]
    assert [check for check in checks if check["status"] not in ("ok", "warning")] == []
    assert {"ray.nodes", "workers"} <= {c["check"] for c in checks if c["status"] == "ok"}


def test_other_users_can_read_no_secret_and_no_data(dev):
    entries = [entry for entry in dev.data.iterdir() if entry.name != ".gitignore"]
    assert {"dev.json", "logs", "kafka", "postgres", "state"} <= {entry.name for entry in entries}
    assert [entry for entry in entries if stat.S_IMODE(entry.stat().st_mode) & 0o077] == []


def test_a_second_dev_on_the_folder_is_refused_and_does_no_harm(dev, tmp_path):
    before = dev.facts
    with Dev(tmp_path, dev.data) as second:
        assert second.process.wait(60) != 0
        assert "already running" in second.output
        assert before["url"] in second.output
        assert "Traceback" not in second.output
    assert dev.facts == before
    assert answer(dev)


def test_a_taken_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with Dev(tmp_path, tmp_path / "data", port=port) as dev:
            assert dev.process.wait(60) != 0
            assert f"Port {port}" in dev.output
            assert "Traceback" not in dev.output
            assert dev.family() == set()


def test_a_job_on_the_folder_uses_the_live_dev(dev):
    with running_stack(None, dev.data, None) as url:
        assert url == dev.facts["url"]
    job = [*SERVICE, "run", "Hello", "--data-dir", dev.data]
    assert subprocess.run(job, capture_output=True, check=True).stdout.strip()
    assert dev.process.poll() is None


def test_the_cancel_that_an_interrupted_job_prints_reaches_the_folder(dev, tmp_path):
    (tmp_path / "in.txt").write_text("Hi\n" * 20)
    job = [*SERVICE, "run", "in.txt", "-o", "out.jsonl", "--data-dir", dev.data]
    with Client(dev.facts["url"], read_own_key(DataFolder(dev.data))) as admin:
        admin.pause(all=True)
        try:
            with subprocess.Popen(job, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as running:
                next(said for said in running.stderr if said.startswith("Sent 20"))
                running.send_signal(signal.SIGINT)
                _, *arguments = shlex.split(running.stderr.readlines()[-1])
            printed = subprocess.check_output([*SERVICE, *arguments, "--json"])
        finally:
            admin.resume(all=True)
    assert json.loads(printed)["status"] == "cancelled"


@pytest.mark.parametrize("component", ["kafka", "postgres", "api", "workers", "ray"])
def test_a_killed_component_restarts_at_the_same_address(dev, component):
    before = dev.facts
    old = psutil.Process(before["pids"][component])
    old_family = [old, *old.children(recursive=True)]
    os.kill(old.pid, signal.SIGKILL)

    dev.wait_for(lambda: dev.facts["pids"][component] != old.pid)

    assert [dev.facts[key] for key in ADDRESSES] == [before[key] for key in ADDRESSES]
    assert answer(dev)
    assert [process for process in old_family if runs(process)] == []


def test_no_log_holds_a_prompt_an_answer_or_a_secret(dev):
    """This runs after the kills above, so that the logs cover those too."""
    traffic = leaks.Traffic(dev, dev.key)
    traffic.run()
    own = ("api-key", "postgres-password", "ray-token")
    private = {*traffic.private, "whsec_", *((dev.data / "state" / n).read_text() for n in own)}
    # Postgres and Python show bytes in hex.
    needles = [form for text in private for form in (text.encode(), text.encode().hex().encode())]
    logs = {path: path.read_bytes() for path in (dev.data / "logs").rglob("*") if path.is_file()}
    assert {"api.log", "workers.log", "postgres.log", "raylet.out"} <= {path.name for path in logs}
    found = [
        (name, line)
        for name, log in (logs | {"output": dev.output.encode()}).items()
        for line in log.splitlines()
        if any(needle in line for needle in needles)
    ]
    assert found == []


def test_kill_9_of_dev_alone_kills_every_component(dev):
    assert len(dev.family()) > 5
    dev.process.kill()
    eventually(lambda: not dev.family())
    assert dev.facts is None
