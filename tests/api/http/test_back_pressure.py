"""Large transfers wait for memory, on every route, while small ones and other tenants go on."""

import contextlib
import re
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import orjson
import pytest

from queue_service.api import app, overflow
from queue_service.api.http import incoming
from queue_service.base import memory
from queue_service.settings import parse_settings
from tests.support import batching
from tests.support.held_engine import HeldEngine, add_replica
from tests.support.service import Service, eventually

MIB = 1 << 20
LARGE = "a" * (2 * MIB)


@pytest.fixture(scope="module")
def budgets():
    return memory.MemoryBudgets()


@pytest.fixture(scope="module")
def service(new_document, budgets):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(app, "MemoryBudgets", lambda: budgets)
        shared = Service(parse_settings(new_document(auth="keys")), ["replicas", "delivery"])
    shared.engine = add_replica(shared, HeldEngine())
    yield shared
    shared.close()


@pytest.fixture(autouse=True)
def _nothing_stays_reserved(budgets):
    yield
    eventually(lambda: budgets.large.used == budgets.medium.used == 0)


def answered(service, prompt, text, **fields):
    handle = service.client.submit(prompt, **fields)
    service.engine.end(prompt, text)
    return handle.result(30).id


@pytest.fixture(scope="module")
def large_id(service):
    """Both its body and its answer are large."""
    return answered(service, "large", LARGE, user=LARGE, idempotency_key="large")


@contextlib.contextmanager
def stalled(service, line, *headers, body=b""):
    """A client that sends this much, and reads nothing."""
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", service.port))
        head = [f"{line} HTTP/1.1", "Host: test", f"Authorization: Bearer {service.key}", *headers]
        client.sendall("\r\n".join([*head, "", ""]).encode() + body)
        yield client


@contextlib.contextmanager
def share_taken(service, budgets):
    upload = ("POST /v1/requests", f"Content-Length: {16 * MIB}")
    with stalled(service, *upload), stalled(service, *upload), stalled(service, *upload):
        eventually(lambda: budgets.large.used == 32 * MIB)
        yield


def test_each_large_transfer_waits_and_small_calls_and_other_tenants_do_not(
    service, budgets, large_id, monkeypatch
):
    http, path, body = service.http, f"/v1/requests/{large_id}", orjson.dumps({"prompt": LARGE})
    other = service.http_with(service.new_key("other"))
    with share_taken(service, budgets):
        monkeypatch.setattr(memory, "WAIT_SECONDS", 0.01)
        refused = [
            http.post("/v1/requests", content=body),
            http.post("/v1/requests", content=iter([body])),
            http.post("/v1/chat/completions", content=body),
            http.post("/v1/responses", content=body),
            http.post(f"{path}/retry"),
            http.post("/v1/requests", json={"prompt": "other", "idempotency_key": "large"}),
            http.post("/v1/requests/retry", json={"status": ["succeeded"]}),
            http.post("/v1/requests/results", json={"ids": [large_id]}),
            *(http.get(url) for url in (path, f"{path}/envelope", "/v1/requests")),
        ]
        assert [(r.status_code, r.headers["retry-after"]) for r in refused] == [(503, "1")] * 11
        assert "Too many large" in refused[0].json()["error"]["message"]

        medium = "m" * (MIB // 2)
        assert service.client.get(answered(service, "medium", medium)).status().text == medium
        assert other.post("/v1/requests", content=body).status_code == 202
        service.engine.end(LARGE)
    assert http.get(path).json()["text"] == LARGE


def test_many_results_count_their_metadata_and_stop_at_16_mib(service, budgets, monkeypatch):
    def results(request_ids):
        return service.http.post("/v1/requests/results", json={"ids": request_ids})

    noted = {"prompt": "noted", "metadata": {"note": "n" * 15_000}}
    accepted = service.http.post("/v1/requests", json=[noted] * 100).json()["data"]
    handles = [service.client.get(status["id"]) for status in accepted]
    for handle in handles:
        handle.cancel()
    cancelled = [handle.wait(30).id for handle in handles]
    with share_taken(service, budgets), monkeypatch.context() as patch:
        patch.setattr(memory, "WAIT_SECONDS", 0.01)
        assert results(cancelled).status_code == 503
    assert [status["id"] for status in results(cancelled).json()["data"]] == cancelled
    assert results(cancelled * 11).json()["error"]["param"] == "ids"
    large = [answered(service, f"nine {i}", "c" * (9 * MIB)) for i in range(3)]
    assert [status["id"] for status in results(large).json()["data"]] == large[:2]


@pytest.mark.parametrize("route", ["", "/events"])
@pytest.mark.long
def test_stalled_readers_hold_only_their_share(service, budgets, route):
    text = "b" * (12 * MIB)
    request_ids = [answered(service, f"{route}{i}", text) for i in range(3)]
    with contextlib.ExitStack() as clients, ThreadPoolExecutor() as threads:
        for request_id in request_ids[:2]:
            clients.enter_context(stalled(service, f"GET /v1/requests/{request_id}{route}"))
        eventually(lambda: budgets.large.used // MIB == 24)
        third = threads.submit(service.http.get, f"/v1/requests/{request_ids[2]}{route}")
        handle = service.client.submit("small")
        service.engine.end("small", "yes")
        assert "".join(handle.stream()) == "yes"
        assert (third.done(), budgets.large.used // MIB) == (False, 24)
        clients.close()
        assert text in third.result(30).text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("url", ["/v1/chat/completions", "/v1/responses"])
def test_a_synchronous_call_holds_nothing_while_it_waits_and_outwaits_a_full_budget(
    service, budgets, monkeypatch, url, stream
):
    messages = [{"role": "user", "content": "plain"}, {"role": "user", "content": LARGE}]
    body = {"messages" if "chat" in url else "input": messages, "stream": stream}
    with ThreadPoolExecutor() as threads:
        call = threads.submit(service.http.post, url, json=body)
        eventually(lambda: "plain" in service.engine.running and budgets.large.used == 0)
        with share_taken(service, budgets):
            monkeypatch.setattr(memory, "WAIT_SECONDS", 0.01)
            padded = {"content": "yes", "refusal": LARGE}
            service.engine.end("plain", {"choices": [{"message": padded, "finish_reason": "stop"}]})
            eventually(lambda: not service.sql("SELECT FROM ledger.queue"))
            with pytest.raises(TimeoutError):
                call.result(0.2)
        assert LARGE in call.result(30).text


def test_an_answer_that_is_larger_than_the_budget_can_be_streamed(service, budgets, monkeypatch):
    monkeypatch.setattr(budgets, "large", memory.Budget(MIB))
    padded = {"content": "yes", "refusal": LARGE}
    body = {"input": "above", "stream": True, "background": True}
    with ThreadPoolExecutor() as threads:
        call = threads.submit(service.http.post, "/v1/responses", json=body, timeout=10)
        service.engine.end("above", {"choices": [{"message": padded, "finish_reason": "stop"}]})
        first = call.result().text
    again = f"/v1/responses/{re.search(r'resp_[0-9a-f]+', first)[0]}?stream=true"
    for text in (first, service.http.get(again, timeout=10).text):
        assert "response.completed" in text
        assert LARGE in text


def test_a_large_line_of_a_batchs_results_waits_too(service, budgets, monkeypatch):
    with openai.OpenAI(base_url=f"{service.url}/v1", api_key=service.key) as client:
        batch = batching.start(client, [batching.line(name, name) for name in ("x", "y")])
        service.engine.end("x", 2 * LARGE)
        service.engine.end("y", "short")
        batching.ended(client, batch)
    path = f"/v1/batches/{batch.id}/results"
    with share_taken(service, budgets):
        monkeypatch.setattr(memory, "WAIT_SECONDS", 0.01)
        assert service.http.get(path).status_code == 503
    lines = [orjson.loads(line) for line in service.http.get(path).iter_lines()]
    assert batching.answers(lines) == [("x", 2 * LARGE), ("y", "short")]


def test_a_large_report_is_refused_while_there_is_no_room(service, budgets):
    service.sql("""
        INSERT INTO ledger.usage
        SELECT 'default', date_trunc('hour', now()), 'model ' || n, '', 1, 0, 0, 0, 1, 0, 1, 0, 0, 0
        FROM generate_series(1, 6000) n
    """)
    with share_taken(service, budgets):
        assert service.http.get("/v1/usage?limit=10000").status_code == 503
        assert service.http.get("/v1/usage?limit=10").status_code == 200
    eventually(lambda: budgets.large.used == 0)
    assert len(service.http.get("/v1/usage?limit=10000").json()["data"]) >= 6000


def test_an_upload_that_stalls_is_refused(service, monkeypatch):
    monkeypatch.setattr(incoming, "STALL_SECONDS", 0.05)
    with stalled(service, "POST /v1/requests", f"Content-Length: {MIB}", body=b"{") as client:
        assert b" 408 " in client.recv(100)


@pytest.mark.parametrize("size", [MIB // 2, 2 * MIB])
def test_large_requests_that_outrun_intake_delay_no_smaller_one_on_kafka(new_service, size):
    service = new_service(["intake", "replicas"], auth="keys")
    ahead, other = overflow.AHEAD_BYTES // size, service.client_with(service.new_key("other"))
    for _ in range(ahead + 2):
        service.client.submit("a" * size)
    service.client.submit("small")
    service.client.submit("medium " * 5000)
    service.http.post("/v1/requests", json=[{"prompt": "Hi"}] * 10)
    other.submit("a" * size)
    kafka, written = service.settings.kafka, Counter()
    for (topic, _), end in service.run(
        service.server.config.app.state.services.barrier.ends()
    ).items():
        written[topic] += end.offset
    assert (written[kafka.accepted_topic], written[kafka.overflow_topic]) == (ahead + 13, 2)
    service.start("intake")
    eventually(lambda: service.model()["queued"] == ahead + 15)
