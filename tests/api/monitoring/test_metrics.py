import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from queue_service.api.monitoring import monitor
from queue_service.ledger.queue import flows
from queue_service.ledger.stats import health
from queue_service.settings import parse_settings
from tests.support import ROOT
from tests.support.service import Service, eventually

TENANT = "hushed"


@pytest.fixture(scope="module")
def service(new_document):
    document = new_document(auth="keys", tenants={TENANT: {"max_queued": 77}})
    shared = Service(parse_settings(document))
    yield shared
    shared.close()


@pytest.fixture(autouse=True)
def uncached(monkeypatch):
    monkeypatch.setattr(monitor, "CACHE_SECONDS", 0)


def families(http):
    reply = http.get("/metrics").raise_for_status()
    return list(text_string_to_metric_families(reply.text))


def scrape(http):
    """Each value, by its name and its labels' values in the order of their names."""
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families(http)
        for sample in family.samples
    }


def test_counters_match_the_answers_and_outlast_their_requests(service):
    client = service.client_with(service.new_key(TENANT))
    before = scrape(service.http)
    results = list(client.map(["Hi"] * 3, max_tokens=4))
    assert client.submit("word " * 200_000).wait(30).status == "failed"
    assert scrape(service.http)["qs_recent_run_seconds", "chat", "99"] > 0
    for result in results:
        client.get(result.id).erase()
    service.run(
        flows.close_idle(service.database, service.run(flows.close_idle(service.database, {})))
    )

    after = scrape(service.http)
    gains = {key[:3]: after[key] - value for key, value in before.items() if "_total" in key[0]}
    assert gains["qs_requests_admitted_total", "chat"] == 4
    assert gains["qs_requests_ended_total", "chat", "succeeded"] == 3
    assert gains["qs_requests_ended_total", "chat", "failed"] == 1
    made = sum(result.usage["completion_tokens"] for result in results)
    assert gains["qs_tokens_total", "output", "chat"] == made
    assert after["qs_replicas", "chat", "ready"] == after["qs_model_condition", "idle", "chat"] == 1


def test_the_docs_list_every_metric_with_its_type_and_labels(service):
    service.client.submit("Hi").result(30)
    found = {
        family.name + "_total" * (family.type == "counter"): (
            family.type,
            {label for sample in family.samples for label in sample.labels} - {"le"},
        )
        for family in families(service.http)
        if family.name.startswith("qs_")
    }
    page = ROOT.joinpath("docs/reference/telemetry.md").read_text()
    rows = re.findall(r"^\| `(qs_\w+)` \| (\w+) \|([^|]*)\|", page, re.MULTILINE)
    assert found == {name: (kind, set(re.findall(r"\w+", its))) for name, kind, its in rows}


def test_only_an_admin_is_told_a_tenants_name(service):
    key = service.new_key(TENANT)
    service.client_with(key).submit("Hi").result(30)
    assert scrape(service.http)["qs_tenant_requests_limit", TENANT] == 77
    for other in (None, key, "no-such-key"):
        assert TENANT not in service.http_with(other).get("/metrics").raise_for_status().text
    assert service.http_with(key).get("/v1/fleet/history").status_code == 403


def test_calls_are_counted_by_template_and_a_caller_adds_no_label(service):
    service.http.get("/v1/requests/marked")
    service.http.get("/marked")
    service.http.request("PURGE", "/healthz")
    service.http_with(None).get("/v1/requests/marked")
    found = scrape(service.http)
    assert found["qs_http_requests_total", "404", "GET", "/v1/requests/{request_id}"] == 1
    assert found["qs_http_request_duration_seconds_sum", "GET", "/v1/requests/{request_id}"] > 0
    assert found["qs_http_requests_total", "401", "GET", "other"] == 1
    assert not re.search("marked|PURGE", str(found))


def test_many_scrapes_share_one_ledger_read(service, monkeypatch):
    readings, read = [], health.timings
    monkeypatch.setattr(health, "timings", lambda *given: readings.append(1) or read(*given))
    scrape(service.http)
    monkeypatch.setattr(monitor, "CACHE_SECONDS", 600)
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(scrape, [service.http_with(None)] * 16))
    assert len(readings) == 1


def test_maintenance_samples_the_queue(service):
    def points():
        return service.http.get("/v1/fleet/history?seconds=60").json()["models"][0]["points"]

    assert eventually(points)[-1]["ready_replicas"] == 1


def test_a_scrape_is_answered_while_postgres_and_kafka_hang(monkeypatch):
    monkeypatch.setattr(monitor, "_LEDGER_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        place = f"127.0.0.1:{silent.getsockname()[1]}"
        document = {
            "kafka": {"bootstrap_servers": place},
            "postgres": {"url": f"postgresql://{place}/ledger"},
            "auth": "none",
        }
        service = Service(parse_settings(document), ["intake", "delivery", "upkeep", "batches"])
        try:
            found = scrape(service.http)
        finally:
            service.close()
    assert {key: value for key, value in found.items() if key[0].startswith("qs_")} == {
        ("qs_postgres_up",): 0,
        ("qs_kafka_up",): 0,
    }
