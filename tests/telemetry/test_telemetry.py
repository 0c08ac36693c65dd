"""How a process's traces are set up, and how it ends."""

import json
import os
import signal
import subprocess
import sys

import httpx
import pytest
import yaml

from queue_service.protocol import traceparent
from queue_service.settings import SettingsError, parse_settings
from queue_service.telemetry import startup
from tests.support.collector import Collector
from tests.support.receiver import SILENCE
from tests.support.service import closed_port

pytestmark = pytest.mark.server

TRACE, SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
VALID = f"00-{TRACE}-{SPAN}-01"
OTLP = "OTEL_EXPORTER_OTLP_"
THERE = "http://127.0.0.1:4318"

SCRIPT = """
import json, sys
from queue_service.telemetry import startup, tracing
from queue_service.settings import parse_settings

startup.start(parse_settings({"traces": json.loads(sys.argv[1])}), "test")
for _ in range(10_000):
    tracing.Span.begin("step", None, {}).end()
print("opentelemetry" in sys.modules)
"""


def run(**traces):
    """The limit is less than the SDK's own wait at exit."""
    command = [sys.executable, "-c", SCRIPT, json.dumps(traces)]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=25)


@pytest.mark.parametrize(
    ("header", "read"),
    [
        (f" {VALID}\t", VALID),
        (f"07-{TRACE}-{SPAN}-f1-more", VALID),
        (f"{VALID}-more", None),
        (f"{VALID}\n", None),
        (VALID.upper(), None),
        (f"ff-{TRACE}-{SPAN}-01", None),
        (f"00-{TRACE}-{'0' * 16}-01", None),
        (VALID[:-1], None),
    ],
)
def test_a_header_is_read_as_the_standard_says(header, read):
    assert traceparent.parse(header) == read


@pytest.mark.parametrize(
    ("given", "environ", "endpoint"),
    [
        (None, {}, None),
        (THERE, {f"{OTLP}ENDPOINT": f"{THERE}/other"}, f"{THERE}/v1/traces"),
        (None, {f"{OTLP}ENDPOINT": f"{THERE}/otlp/"}, f"{THERE}/otlp/v1/traces"),
        (None, {f"{OTLP}ENDPOINT": THERE, f"{OTLP}TRACES_ENDPOINT": f"{THERE}/in"}, f"{THERE}/in"),
        (None, {f"{OTLP}ENDPOINT": THERE, f"{OTLP}PROTOCOL": "grpc"}, None),
        (None, {f"{OTLP}ENDPOINT": THERE, "OTEL_TRACES_EXPORTER": "none"}, None),
        (THERE, {"OTEL_SDK_DISABLED": "true"}, None),
    ],
)
def test_the_standard_variables_become_settings_that_actors_get(given, environ, endpoint):
    settings = parse_settings({"traces": {"endpoint": given}})
    assert startup.resolve(settings, environ, is_local=False).traces.endpoint == endpoint


def test_a_bad_address_is_refused_and_not_quoted():
    environ = {f"{OTLP}ENDPOINT": "http://me:private@127.0.0.1"}
    with pytest.raises(SettingsError, match=r"traces\.headers") as raised:
        startup.resolve(parse_settings({}), environ, is_local=False)
    assert "private" not in str(raised.value)


def test_with_no_endpoint_opentelemetry_is_not_imported():
    assert run().stdout == "False\n"


@pytest.mark.long
def test_a_collector_that_is_down_or_silent_holds_up_neither_work_nor_exit():
    silent = Collector(SILENCE)
    with closed_port() as port:
        logs = [run(endpoint=url).stderr for url in (f"http://127.0.0.1:{port}", silent.url)]
    silent.close()
    assert silent.received
    assert all(0 < len([json.loads(line) for line in log.splitlines()]) < 5 for log in logs)


def test_the_api_sends_its_last_spans_on_sigterm_and_logs_json(new_document, tmp_path):
    collector = Collector()
    (tmp_path / "settings.yaml").write_text(yaml.safe_dump(new_document()))
    environ = {f"{OTLP}ENDPOINT": collector.url, f"{OTLP}HEADERS": "authorization=Basic%20abc"}
    command = ["-m", "queue_service", "api", "--port=0", "--config", tmp_path / "settings.yaml"]
    with subprocess.Popen(
        [sys.executable, *command], env=os.environ | environ, stderr=subprocess.PIPE
    ) as api:
        try:
            url = f"http://127.0.0.1:{json.loads(api.stderr.readline())['port']}/v1/requests"
            reply = httpx.post(url, json={"prompt": "Hi"}, timeout=30, trust_env=False)
            api.terminate()
            lines = api.communicate(timeout=30)[1].splitlines()
        finally:
            api.kill()
    collector.close()
    assert api.returncode == -signal.SIGTERM
    assert {json.loads(line)["role"] for line in lines} == {"api"}
    [span] = collector.spans()
    assert span.attributes["queue_service.request.id"] == reply.json()["id"]
    [sent] = collector.received
    assert (sent.path, sent.headers["authorization"]) == ("/v1/traces", "Basic abc")
