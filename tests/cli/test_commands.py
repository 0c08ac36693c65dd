import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from queue_service.cli import app
from queue_service.cli.options import CommandError
from queue_service.engines.simulated import expected_text
from queue_service.sdk.jobs import wait_reasons
from tests.support.service import closed_port, eventually


def command(*arguments, stdin=b"", **environ):
    done = subprocess.run(
        [sys.executable, "-P", "-m", "queue_service", *map(str, arguments)],
        input=stdin,
        capture_output=True,
        env=os.environ | environ,
        check=False,
    )
    assert b"Traceback" not in done.stderr
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def printed(service, *arguments):
    """In this process, which saves the second that `command` takes to start one."""
    given = [*map(str, arguments), "--url", service.url]
    return CliRunner().invoke(app, given, catch_exceptions=False).stdout


@pytest.mark.parametrize(("prompt", "stdin"), [("a\nü", b""), ("-", "a\r\nü\r\n".encode("utf-16"))])
def test_run_prints_the_answer_alone(service, prompt, stdin):
    answer = expected_text({"messages": [{"role": "user", "content": "a\nü"}]})
    assert command("run", prompt, "--url", service.url, stdin=stdin)[:2] == (0, answer + "\n")


def test_an_answer_can_be_streamed(service):
    answer = expected_text({"messages": [{"role": "user", "content": "Hi"}]}) + "\n"
    assert printed(service, "run", "Hi", "--stream") == answer
    options = ("--metadata", "job=a=b", "--expires-in", 600)
    request_id = printed(service, "submit", "Hi", *options).strip()
    assert command("get", request_id, "--stream", QS_URL=service.url)[:2] == (0, answer)
    assert [s.id for s in service.client.list(metadata={"job": "a=b"})] == [request_id]
    with pytest.raises(CommandError, match="--json"):
        printed(service, "get", request_id, "--stream", "--json")


def test_run_exits_non_zero_when_the_request_fails(service):
    code, out, err = command("run", "-", stdin=b"word " * 200_000, QS_URL=service.url)
    assert (code, out) == (1, "")
    assert "context_length_exceeded" in err


def test_submit_get_list_and_status(service):
    label = "[red]\x1b[2Jü"
    request_id = printed(service, "submit", "Hi", "--custom-id", label).strip()
    status = json.loads(printed(service, "get", request_id, "--wait", 30, "--json"))
    assert (status["status"], status["custom_id"]) == ("succeeded", label)
    listed = command("list", "--custom-id", label, QS_URL=service.url, PYTHONIOENCODING="ascii")
    [_, row] = listed[1].splitlines()
    assert row.split()[:2] == [request_id, "succeeded"]
    assert row.split()[-1] == "[red]\\x1b[2J\\xfc"
    rows = [line.split()[:5] for line in printed(service, "status").splitlines()]
    assert ["chat", "idle", "0", "0", "1/1"] in rows


def test_cancel_retry_redeliver_and_erase_with_a_non_admin_key(
    new_service, new_receiver, monkeypatch
):
    service, receiver = new_service(without=["replicas"], auth="keys"), new_receiver()
    key = service.new_key()

    def output(*arguments):
        return printed(service, *arguments, "--api-key", key)

    first = output("submit", "Hi", "--webhook", receiver.url).strip()
    eventually(lambda: output("get", first).startswith(f"{first} queued (position "))
    assert output("cancel", first) == f"{first} cancelled\n"
    eventually(lambda: receiver.received)
    assert json.loads(output("redeliver", first, "--json"))["id"] == first
    eventually(lambda: receiver.received[1:])
    changes = (
        "--max-tokens",
        "2",
        "--custom-id",
        "new",
        "--changes",
        '{"webhook": null, "metadata": {"n": 1}}',
    )
    second = service.client.get(output("retry", first, *changes).strip())
    assert json.loads(output("erase", first, "--json"))["deleted"]
    code, _, err = command("get", first, QS_URL=service.url, QS_API_KEY=key)
    assert (code, "was erased" in err) == (1, True)

    # The replicas start only once `run` has asked what holds its request up.
    asked, diagnose = [], wait_reasons.diagnose
    monkeypatch.setattr(wait_reasons, "REPORT_SECONDS", 0.05)
    monkeypatch.setattr(wait_reasons, "diagnose", lambda *call: asked.append(1) or diagnose(*call))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(output, "run", "Hi")
        eventually(lambda: asked or running.done())
        service.start("replicas")
        assert running.result().strip()
    status = second.result(30)
    assert (status.usage["completion_tokens"], status.metadata) == (2, {"n": 1})
    assert status.custom_id == "new"


def test_the_api_names_a_taken_port(service):
    code, _, err = command("api", "--port", service.port)
    assert code == 1
    assert f"127.0.0.1:{service.port}" in err


def test_migrate_names_what_it_cannot_reach(ledger_url):
    with closed_port() as port:
        code, _, err = command(
            "migrate", QS_POSTGRES__URL=f"postgresql://u:hidden@127.0.0.1:{port}/d"
        )
        assert (code, "postgres.url" in err, "hidden" in err) == (1, True, False)
        servers = f"127.0.0.1:{port}"
        code, _, err = command(
            "migrate", QS_POSTGRES__URL=ledger_url, QS_KAFKA__BOOTSTRAP_SERVERS=servers
        )
        assert (code, "Kafka" in err) == (1, True)
