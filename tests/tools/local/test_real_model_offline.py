"""The default `dev` with its real model: prepared, then traced where there is no network."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from queue_service import Client
from tests.support import namespace
from tests.support.dev_process import SERVICE, Dev, eventually

pytestmark = [pytest.mark.long, pytest.mark.timeout(400)]

# It listens on every interface of its namespace, and talks to itself at that address.
LEAK = """
import socket
server = socket.create_server(("0.0.0.0", 7001))
socket.create_connection(("0.0.0.0", 7001))
datagrams = socket.socket(type=socket.SOCK_DGRAM)
datagrams.bind(("127.0.0.1", 7002))
datagrams.sendto(b"", ("0.0.0.0", 7002))
datagrams.sendmsg([b""], [], 0, ("0.0.0.0", 7002))
"""


def leak(strace, trace):
    return subprocess.call([*namespace.tracing(strace, trace), sys.executable, "-c", LEAK])


def use_dev(strace, work):
    work = Path(work)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The same engine on every machine.
    under = namespace.tracing(strace, work / "trace")
    with Dev(work, work / "data", settings=None, under=under) as dev:
        facts = dev.ready()
        with Client(facts["url"]) as client:
            question = client.submit("What is the capital of France?", max_tokens=24, temperature=0)
            seen = {"answer": question.result(timeout=100).text, **race(client)}
        sockets = psutil.net_connections("inet")
        seen["listening"] = [s.laddr.ip for s in sockets if s.status in ("LISTEN", "NONE")]
        os.kill(facts["pids"]["dev"], signal.SIGINT)
        dev.process.wait(60)
        return seen | {"ports": [facts[key].rpartition(":")[2] for key in ("kafka", "ray")]}


def race(client):
    long = client.submit("Tell a long story.", max_tokens=4000, ignore_eos=True)
    eventually(lambda: long.status().status == "running")
    client.submit("Say hi.", max_tokens=2).result(timeout=100)
    overtaken = long.status().status
    long.cancel()
    return {"long_when_short_ended": overtaken, "long_at_last": long.wait(100).status}


@pytest.fixture(scope="module")
def seen(tmp_path_factory, program):
    work = tmp_path_factory.mktemp("offline")
    subprocess.run([*SERVICE, "dev", "--prepare"], cwd=work, check=True)
    left_by_prepare = [entry.name for entry in work.iterdir()]
    seen = namespace.call_inside(use_dev, program("strace"), work)
    return seen | {"prepare": left_by_prepare, "calls": namespace.addresses(work / "trace")}


def test_prepare_only_downloads_and_then_the_model_answers_without_a_network(seen):
    assert seen["prepare"] == []
    assert "Paris" in seen["answer"]


def test_a_short_request_overtakes_a_long_one_that_is_running(seen):
    assert seen["long_when_short_ended"] == "running"
    assert seen["long_at_last"] == "cancelled"


def test_nothing_is_dialled_or_bound_beyond_loopback(seen):
    bound = {port for call, _, port in seen["calls"] if call == "bind"}
    assert bound >= set(seen["ports"]), "The trace did not follow the components."
    assert namespace.beyond_loopback(seen["calls"]) == set()


def test_every_listener_is_on_loopback(seen):
    assert len(seen["listening"]) >= 4
    assert [host for host in seen["listening"] if not namespace.is_loopback(host)] == []


def test_the_check_sees_a_leak(tmp_path, program):
    assert namespace.call_inside(leak, program("strace"), tmp_path / "trace") == 0
    leaks = namespace.beyond_loopback(namespace.addresses(tmp_path / "trace"))
    assert {call for call, _, _ in leaks} == {"bind", "connect", "sendto", "sendmsg"}
