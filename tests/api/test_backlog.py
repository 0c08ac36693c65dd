from concurrent.futures import ThreadPoolExecutor

import pytest

from queue_service import Client, QueueFullError
from queue_service.api import backlog
from queue_service.engines.simulated import expected_text
from queue_service.protocol import ids
from queue_service.settings import parse_settings
from tests.support.relay import Relay
from tests.support.service import Service, eventually

LIMITED = {"default": {"max_queued": 5}}


def post(http, **fields):
    return http.post("/v1/requests", json={"prompt": "Hi"} | fields)


def test_the_limit_holds_against_a_burst_and_for_its_tenant_alone(new_service):
    service = new_service(without=["replicas"], auth="keys", tenants=LIMITED)
    first = service.client.submit("Hi", idempotency_key="first")
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda _: post(service.http), range(48)))
    assert sorted(reply.status_code for reply in replies) == [202] * 4 + [429] * 44
    refused = post(service.http)
    assert (refused.headers["retry-after"], refused.json()["error"]["code"]) == ("1", "queue_full")
    assert "x-should-retry" not in refused.headers
    assert post(service.http, idempotency_key="first").json()["id"] == first.id
    assert post(service.http_with(service.new_key("other"))).status_code == 202
    with Client(service.url, service.key, retry_for=0.1) as client:
        with pytest.raises(QueueFullError, match=r"limit of 5 .*tenants\.default\.max_queued"):
            client.submit("Hi")

    first.cancel()
    items = [{"prompt": "a"}, {"prompt": "b"}, {"prompt": "Hi", "idempotency_key": "first"}]
    fits, over, known = service.http.post("/v1/requests", json=items).json()["data"]
    assert (fits["status"], known["status"]) == ("pending", "cancelled")
    assert over["error"]["code"] == "queue_full"
    assert service.http.post(f"/v1/requests/{first.id}/retry").status_code == 429

    with ThreadPoolExecutor(1) as pool:
        patient = pool.submit(service.client.submit, "Hi")
        service.start("replicas")
        assert patient.result().result(30).text


def test_the_last_known_figure_serves_while_postgres_is_down(new_document):
    document = new_document(tenants=LIMITED)
    with Relay(document["postgres"]["url"]) as relay:
        settings = parse_settings(document | {"postgres": {"url": relay.url}})
        service = Service(settings, without=["replicas"])
        try:
            for _ in range(3):
                service.client.submit("Hi")
            counted = service.server.config.app.state.services.submitter._backlog
            eventually(lambda: counted._counts == {"default": 3})
            relay.cut()
            replies = [post(service.http, idempotency_key=key) for key in "abca"]
            assert [reply.status_code for reply in replies] == [202, 202, 429, 202]
        finally:
            service.close()


def test_a_record_that_never_arrives_stops_counting(new_service, monkeypatch):
    monkeypatch.setattr(backlog, "_WRITE_OFF_SECONDS", 0.05)
    service = new_service(without=["intake", "replicas"], tenants={"default": {"max_queued": 1}})
    assert [post(service.http).status_code for _ in "123"] == [202, 429, 429]
    ends = service.run(service.server.config.app.state.services.barrier.ends())
    for (topic, partition), end in ends.items():
        statement = "INSERT INTO ledger.positions VALUES ($1, $2, $3, $4)"
        service.sql(statement, topic, partition, end.generation, end.offset)
    eventually(lambda: post(service.http).status_code == 202)


def test_map_waits_for_room_and_fails_nothing(new_service):
    service = new_service(tenants=LIMITED)
    prompts = [str(i) for i in range(40)]
    with Client(service.url, retry_for=0) as client:
        texts = [status.text for status in client.map(iter(prompts), window=60)]
    assert texts == [expected_text({"messages": [{"role": "user", "content": p}]}) for p in prompts]


def test_a_long_wait_for_intake_is_counted_in_little_memory():
    unadmitted, accepted = backlog.Unadmitted(), [ids.fresh() for _ in range(100_000)]
    for request_id in accepted:
        unadmitted.writing.add(request_id)
        unadmitted.confirm(request_id)
    assert len(unadmitted) == 100_000
    assert len(unadmitted.written) < 4000
    for request_id in accepted[:50_000]:
        unadmitted.discard(request_id)
    assert 50_000 <= len(unadmitted) <= 50_200
    for request_id in accepted[50_000:]:
        unadmitted.discard(request_id)
    assert len(unadmitted) == 0
