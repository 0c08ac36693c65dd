"""A data folder that an earlier release made opens whole. The release comes from git's history."""

import json
import signal
import subprocess
import sys

import httpx
import psutil
import pytest

from benchmarks.release import export
from queue_service import Client
from queue_service.engines.simulated import expected_text
from queue_service.kafka import Producer
from queue_service.settings import KafkaSettings
from tests.support.dev_process import SERVICE, Dev, eventually
from tests.support.outside_client import produce

pytestmark = [pytest.mark.long, pytest.mark.timeout(300)]

RELEASES = ["7c708ca"]
SETTINGS = """
auth: keys
default_model: chat
models:
  - {name: chat, engine: {type: simulated, args: {token_seconds: 0}}}
  - {name: paused, engine: {type: simulated, args: {token_seconds: 0}}}
  - {name: slow, engine: {type: simulated, args: {token_seconds: 0.05}}}
workers: {checkpoint: 1}
"""
LONG = {"prompt": "Go on", "max_tokens": 300, "ignore_eos": True}


def command(dev, env, *arguments):
    arguments = [*SERVICE, *arguments, "--config", dev.facts["config"]]
    return subprocess.check_output(arguments, env=env, text=True)


def start_batch(http, model):
    body = {"model": model, "messages": [{"role": "user", "content": "Line"}]}
    line = {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": body}
    file = http.post(
        "/v1/files", data={"purpose": "batch"}, files={"file": json.dumps(line).encode()}
    )
    asked = {
        "input_file_id": file.json()["id"],
        "endpoint": line["url"],
        "completion_window": "24h",
    }
    return http.post("/v1/batches", json=asked).json()["id"]


def output_of(http, batch):
    file = eventually(lambda: http.get(f"/v1/batches/{batch}").json()["output_file_id"])
    return http.get(f"/v1/files/{file}/content").json()


@pytest.mark.parametrize("release", RELEASES)
def test_all_that_a_release_stored_survives_a_crash_and_an_upgrade(release, tmp_path):
    data, code = tmp_path / "data", tmp_path / "release"
    code.mkdir()
    old_env = export(release, code)
    with Dev(tmp_path, data, SETTINGS, env=old_env) as old:
        facts = old.ready()
        kafka = KafkaSettings(bootstrap_servers=facts["kafka"])
        imported = [sys.executable, "-P", "-c", "import queue_service as q; print(q.__file__)"]
        api_env = psutil.Process(facts["pids"]["api"]).environ()
        assert str(code) in subprocess.check_output(imported, env=api_env, text=True)
        key = command(old, api_env, "keys", "create", "default", "--admin").split()[0]
        headers = {"Authorization": f"Bearer {key}"}
        with (
            Client(facts["url"], key) as client,
            httpx.Client(base_url=facts["url"], headers=headers) as http,
        ):
            done = client.submit("Done", idempotency_key="k", metadata={"a": "b"}).result(60)
            ended_batch = start_batch(http, "chat")
            ended_output = output_of(http, ended_batch)
            client.pause(model="paused")
            queued, open_batch = (
                client.submit("Queued", model="paused"),
                start_batch(http, "paused"),
            )
            secret = http.get("/v1/webhooks/secrets").raise_for_status().json()
            produce(kafka, kafka.requests_topic, [b"not a request"])
            eventually(lambda: "not a request" in command(old, api_env, "dead-letters", "list"))
            running = client.submit(model="slow", **LONG)
            next(event for event in running.events() if event.type == "delta")
        # With all but Kafka frozen, this one stays on its topic.
        old.signal_everything(signal.SIGSTOP)
        psutil.Process(facts["pids"]["kafka"]).resume()
        with Producer(facts["kafka"]) as producer:
            unread = producer.submit("Unread")
        old.signal_everything(signal.SIGKILL)

    with Dev(tmp_path, data, SETTINGS) as new:
        url = new.ready()["url"]
        with Client(url, key) as client, httpx.Client(base_url=url, headers=headers) as http:
            kept = client.get(done.id).result()
            assert (kept.response, kept.metadata) == (done.response, {"a": "b"})
            assert client.submit("Done", idempotency_key="k", metadata={"a": "b"}).id == done.id
            assert output_of(http, ended_batch) == ended_output
            assert http.get("/v1/webhooks/secrets").json() == secret
            assert "not a request" in command(new, None, "dead-letters", "list")
            assert client.get(unread.id).result(60).text == expected_text({"prompt": "Unread"})
            resumed = client.get(running.id).result(90)
            assert (resumed.attempts, resumed.text) == (2, expected_text(LONG))
            assert client.get(queued.id).status().status == "queued"
            client.resume(model="paused")
            assert client.get(queued.id).result(60).text == expected_text({"prompt": "Queued"})
            assert output_of(http, open_batch)["response"]["status_code"] == 200
