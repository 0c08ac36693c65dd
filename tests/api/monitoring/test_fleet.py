import json
from datetime import timedelta

import pytest
from typer.testing import CliRunner

from queue_service.api.monitoring import intake
from queue_service.cli import app
from queue_service.consumers.intake.offsets import record_source_starts
from queue_service.kafka.topics import create_topics
from queue_service.ledger.fleet import plans
from queue_service.ledger.fleet.plans import ModelPlan, PoolPlan
from queue_service.ledger.stats import health, history
from queue_service.ledger.stats.history import HistoryPoint
from queue_service.settings import parse_settings
from tests.support.batching import line, start
from tests.support.outside_client import produce
from tests.support.service import ENDLESS, Service, closed_port, eventually, simulated
from tests.support.sync_calls import sdk

CONSUMERS = ("intake", "delivery", "upkeep", "batches", "replicas")


def status(service, *options):
    result = CliRunner().invoke(app, ["status", "--url", service.url, *options])
    assert result.exit_code == 0, result.output
    return result.stdout


def topic(service, name):
    return next(each for each in service.client.fleet()["intake"] if each["topic"] == name)


@pytest.fixture
def backlog(new_service):
    """One request runs and three wait. Nothing samples the queue but the test."""
    slow = simulated(token_seconds=1) | {"max_in_flight": 1}
    service = new_service(models=[slow], without=["upkeep"])
    for _ in range(4):
        service.client.submit("Hi", **ENDLESS)
    eventually(lambda: (service.model()["queued"], service.model()["running"]) == (3, 1))
    return service


def test_status_says_that_arrivals_outrun_a_full_fleet(backlog):
    assert backlog.model()["rates"] is None
    now = backlog.run(health.clock(backlog.database))
    for ago in (5, 10, 15, 20):
        at = now - timedelta(seconds=ago)
        backlog.run(
            history.add(backlog.database, at, 5, {"chat": HistoryPoint(3, 1, 1, 40, 25, 900)})
        )

    model = json.loads(status(backlog, "--json"))["models"][0]
    assert model["rates"] == {"arriving": 40, "ending": 25, "tokens": 900}
    assert (model["condition"], model["eta_seconds"]) == ("overloaded", None)
    assert [(t["tenant"], t["queued"]) for t in model["tenants"]] == [("default", 3)]
    assert model["oldest_wait_seconds"] > 0
    assert "behind: 40 requests a second keep arriving, and 25 end" in status(backlog)
    assert "replicas.max" in status(backlog)

    past = backlog.http.get("/v1/fleet/history", params={"seconds": 60}).json()
    assert [point["ending"] for point in past["models"][0]["points"]] == [25] * 4
    assert backlog.http.get("/v1/fleet/history?model=none").json()["models"] == []
    for query in ("seconds=59", "seconds=604801", "model=%00", "minutes=5"):
        assert backlog.http.get(f"/v1/fleet/history?{query}").status_code == 400


def test_a_batch_that_comes_in_fast_is_a_backlog_with_an_eta_for_all_its_lines(new_service):
    slow = simulated(token_seconds=1) | {"max_in_flight": 1}
    tenants = {"default": {"max_queued": 10}}
    service = new_service(models=[slow], tenants=tenants, without=["upkeep"])
    start(sdk(service), [line(n, **ENDLESS) for n in range(100)])
    eventually(lambda: (service.model()["queued"], service.model()["running"]) == (8, 1))
    now = service.run(health.clock(service.database))
    for ago in (5, 10, 15, 20):
        at = now - timedelta(seconds=ago)
        service.run(
            history.add(service.database, at, 5, {"chat": HistoryPoint(8, 1, 1, 643, 2, 90)})
        )

    assert (service.model()["condition"], service.model()["eta_seconds"]) == ("working", 50)
    assert "gone in about 50 s: 2 requests a second end. That includes 91 lines" in status(service)


def test_the_plan_shows_what_waits_and_what_is_outdated_as_plain_text(backlog):
    error = "[red]No \x1b[2Jmemory\n! forged"
    pool = PoolPlan(
        accelerator="2 x L4",
        accelerators=2,
        min=0,
        max=4,
        desired=2,
        reason="For the backlog.",
        version="new",
        replicas=["next"],
        waiting={"next": 400},
        blocked_reason="No node has 2 x L4.",
    )
    plan = ModelPlan(pools=[pool], outdated={"chat": 8}, rollout_error=error)
    backlog.run(plans.publish(backlog.database, {"chat": plan}))

    model = backlog.model()
    shown = [(r["state"], r["outdated"], r["accelerators"], r["pool"]) for r in model["replicas"]]
    assert shown == [("ready", True, 8, None), ("waiting", False, 0, 0)]
    assert model["replicas"][1]["pid"] is None
    assert (model["condition"], model["rollout_error"]) == ("no_accelerator", error)
    assert backlog.client.fleet()["problems"] == []
    text = status(backlog)
    assert "1 ready on earlier settings, 1 waiting for a node (up to 7 min)" in text
    assert "can't start: [red]No \\x1b[2Jmemory ! forged\n" in text


def test_a_removed_models_backlog_waits_in_sight(backlog):
    backlog.stop("chat")
    later = Service(backlog.settings.model_copy(update={"models": []}), without=CONSUMERS)
    try:
        model = later.model()
        assert (model["queued"], model["condition"], model["pools"]) == (4, "no_model", [])
        assert "no such model" in status(later)
    finally:
        later.close()


def test_intake_lag_is_reported_by_topic_with_its_cause(new_service, monkeypatch):
    kafka = (service := new_service(without=["intake", "replicas"])).settings.kafka
    service.client.submit("Hi")
    produce(kafka, kafka.requests_topic, [b'{"prompt": "Hi"}', b"not JSON"])
    assert service.client.fleet()["intake_lag"] == 3
    assert topic(service, kafka.requests_topic)["state"] == "ok"

    monkeypatch.setattr(intake, "STUCK_SECONDS", 0)
    stuck = topic(service, kafka.accepted_topic)
    assert (stuck["state"], stuck["lag"], len(stuck["stuck_partitions"])) == ("stuck", 1, 1)
    assert f"! {kafka.accepted_topic}: Intake has not moved" in status(service)

    service.start("intake")
    eventually(lambda: service.client.fleet()["intake_lag"] == 0)
    fleet = service.client.fleet()
    assert ({t["state"] for t in fleet["intake"]}, fleet["dead_letters"]) == ({"ok"}, 1)


def test_a_source_lags_from_its_start_and_says_when_its_tenant_is_full(new_document, monkeypatch):
    monkeypatch.setattr(intake, "STUCK_SECONDS", 0)
    document = new_document(tenants={"small": {"max_queued": 1}})
    name, absent = (f"{document['kafka']['topic_prefix']}-{end}" for end in ("in", "absent"))
    sources = [{"topic": t, "tenant": "small", "start": "latest"} for t in (name, absent)]
    settings = parse_settings(document | {"sources": sources})
    service = Service(settings, without=CONSUMERS)

    def write(count):
        produce(settings.kafka, name, [b'{"prompt": "Hi"}'] * count)

    try:
        service.run(create_topics(settings.kafka, [name]))
        write(5)
        assert (topic(service, name)["lag"], topic(service, absent)["state"]) == (0, "missing")
        service.run(record_source_starts(settings))
        write(1)
        assert topic(service, name)["lag"] == 1
        service.start("intake")
        eventually(lambda: service.model()["queued"] == 1)
        service.stop("intake")
        write(2)
        for _ in range(2):
            assert [topic(service, name)[key] for key in ("state", "lag")] == ["full", 2]
    finally:
        service.close()


def test_the_fleet_is_reported_while_kafka_is_down(new_ledger):
    with closed_port() as port:
        document = {
            "kafka": {"bootstrap_servers": f"127.0.0.1:{port}"},
            "postgres": {"url": new_ledger()},
            "auth": "none",
            "models": [simulated() | {"replicas": {"min": 0, "max": 2}}],
        }
        service = Service(parse_settings(document), without=CONSUMERS)
        try:
            fleet, text = service.client.fleet(), status(service)
            metrics = service.http.get("/metrics").text
        finally:
            service.close()
    assert (fleet["kafka_up"], fleet["intake_lag"], fleet["dead_letters"]) == (False, None, None)
    assert [fleet["models"][0][key] for key in ("desired_replicas", "blocked_reason")] == [0, None]
    assert "Kafka DOWN, intake lag unknown" in text
    assert "\nqs_kafka_up 0.0\n" in metrics
    assert "\nqs_postgres_up 1.0\n" in metrics


def test_status_says_why_the_ledger_cannot_be_read(new_service):
    service = new_service(without=CONSUMERS)
    service.run(service.database.fetch("ALTER TABLE ledger.history RENAME TO hidden"))
    result = CliRunner().invoke(app, ["status", "--url", service.url])
    assert "run `queue-service migrate`" in str(result.exception)
