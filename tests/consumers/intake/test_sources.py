import json
import secrets
import subprocess
import sys

import pytest
import yaml
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import NewPartitions, NewTopic
from structlog.testing import capture_logs
from typer.testing import CliRunner

from queue_service import NotFoundError
from queue_service.cli import app
from queue_service.consumers.intake.offsets import record_source_starts
from queue_service.kafka import reader
from queue_service.protocol import ids
from queue_service.settings import parse_settings
from tests.support import ROOT
from tests.support.outside_client import (
    admin,
    consume,
    is_empty,
    open_clients,
    options,
    produce,
    set_topic_config,
)
from tests.support.service import Service, eventually

EXAMPLE = ROOT / "examples" / "topic"
TEMPLATE = {"prompt": "Classify: {{ value.body }}", "custom_id": "{{ value.id }}", "max_tokens": 4}


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr("queue_service.consumers.intake.consumer.POLL_SECONDS", 0.2)


def name():
    return f"theirs-{secrets.token_hex(4)}"


def source(**more):
    return {"topic": name(), "template": TEMPLATE, "results_topic": name()} | more


def ticket(number):
    return {"id": number, "body": "Hi"}


def create(kafka, *topics, **config):
    client = admin(kafka)
    for made in client.create_topics([NewTopic(t, 2, 1, config=config) for t in topics]).values():
        made.result()
    eventually(lambda: all(is_empty(kafka, topic) for topic in topics))


def exists(kafka, topic):
    return topic in admin(kafka).list_topics(timeout=30).topics


def records_on(kafka, topic, count):
    eventually(lambda: exists(kafka, topic))
    return consume(kafka, topic, count)


def answers(kafka, its, count):
    """By custom_id."""
    found = [json.loads(r.value()) for r in records_on(kafka, its["results_topic"], count)]
    return {status["custom_id"]: status for status in found}


def admitted(service, its):
    rows = service.sql("SELECT custom_id FROM ledger.requests WHERE source = $1", its["topic"])
    return sorted(row[0] for row in rows)


class Shared:
    """One service, in which each test has sources of its own."""

    def __init__(self, new_document, folder):
        first = source(tenant="support")
        self.sources = {
            "kept": source(tenant="support"),
            "bad": source(tenant="support"),
            "envelopes": source(template=None),
            "first": first,
            "second": source(
                topic=first["results_topic"],
                tenant="support",
                template={"prompt": "Again: {{ value.text }}", "custom_id": "{{ value.id }}"},
            ),
            "transactions": source(),
            "small": source(
                template=TEMPLATE | {"max_tokens": "{{ value.n }}", "ignore_eos": True}
            ),
            "compacted": source(),
            "paused": source(tenant="sales"),
            "missing": source(tenant="support"),
        }
        sources = [its | {"start": "earliest"} for its in self.sources.values()]
        document = new_document(auth="keys", sources=sources)
        settings = parse_settings(document)
        self.kafka = settings.kafka
        theirs = [its for role, its in self.sources.items() if role not in ("second", "missing")]
        create(self.kafka, *(its["topic"] for its in theirs))
        create(self.kafka, self.sources["small"]["results_topic"], **{"max.message.bytes": "2000"})
        compact = {"cleanup.policy": "compact"}
        create(self.kafka, self.sources["compacted"]["results_topic"], **compact)
        self.config = folder / "settings.yaml"
        self.config.write_text(yaml.safe_dump(document))
        self.service = Service(settings)

    def dead_letters(self, *arguments, stdin=None):
        line = ["dead-letters", *arguments, "--json", "--config", str(self.config)]
        with capture_logs():
            return json.loads(CliRunner().invoke(app, line, input=stdin).stdout)


@pytest.fixture(scope="module")
def shared(new_document, tmp_path_factory):
    made = Shared(new_document, tmp_path_factory.mktemp("sources"))
    yield made
    made.service.close()


def test_an_answer_keeps_the_key_and_headers_of_its_record(shared):
    kafka, its = shared.kafka, shared.sources["kept"]
    headers = [("trace", b"\xff\0"), ("none", None), ("trace", b""), ("größe", b"2")]
    keys = {"1": b"\0\xfe", "2": None, "3": b""}
    for number, key in keys.items():
        produce(kafka, its["topic"], [ticket(int(number))], key=key, headers=headers)
    for record in records_on(kafka, its["results_topic"], 3):
        status = json.loads(record.value())
        assert (record.key(), record.headers()) == (keys.pop(status["custom_id"]), headers)
        assert (status["status"], status["tenant"]) == ("succeeded", "support")
    assert is_empty(kafka, kafka.results_topic)
    monitor = Consumer(options(kafka, **{"group.id": f"{kafka.topic_prefix}.intake"}))
    try:
        eventually(lambda: monitor.committed([TopicPartition(its["topic"], 0)], 30)[0].offset == 3)
    finally:
        monitor.close()


def test_without_a_template_records_are_envelopes_and_an_invalid_one_is_answered(shared):
    its = shared.sources["envelopes"]
    sound = {"prompt": "Hi", "custom_id": "sound", "idempotency_key": "k"}
    faulty = {"prompt": "Hi", "custom_id": "faulty", "model": "chta"}
    produce(shared.kafka, its["topic"], [sound, sound, faulty])
    found = answers(shared.kafka, its, 2)
    assert found["sound"]["status"] == "succeeded"
    assert found["faulty"]["error"]["code"] == "model_not_found"
    assert admitted(shared.service, its) == ["faulty", "sound"]


def test_a_dead_letter_is_replayed_to_its_own_source_and_tenant_once(shared):
    kafka, its = shared.kafka, shared.sources["bad"]
    produce(kafka, its["topic"], [{"id": 1, "bdy": "Hi"}], key=b"k", headers=[("trace", b"t")])
    consume(kafka, kafka.dead_letters_topic, 1)
    [row] = shared.dead_letters("list")["data"]
    assert "Unknown key 'body'. Did you mean 'bdy'?" in row["reason"]
    assert shared.dead_letters("replay", row["id"])["outcome"] == "refused"

    replay = ("replay", row["id"], "--value", "-")
    sent = shared.dead_letters(*replay, stdin=json.dumps(ticket(1)))
    [record] = records_on(kafka, its["results_topic"], 1)
    status = json.loads(record.value())
    assert (status["id"], status["tenant"]) == (sent["request_id"], "support")
    assert (record.key(), record.headers()) == (b"k", [("trace", b"t")])
    assert (
        shared.dead_letters(*replay, stdin=json.dumps(ticket(2)))["outcome"] == "already_replayed"
    )
    assert shared.dead_letters("list")["data"][0]["status"] == "succeeded"
    assert len(consume(kafka, its["topic"], 2)) == 2
    assert is_empty(kafka, kafka.requests_topic)

    gone = shared.sources["missing"]["topic"]
    origin = {"qs-topic": gone, "qs-partition": "0", "qs-offset": "0"}
    produce(kafka, kafka.dead_letters_topic, [ticket(3)], headers=origin)
    [row] = [r for r in shared.dead_letters("list")["data"] if r["origin"].startswith(gone)]
    assert "missing or forbidden" in shared.dead_letters("replay", row["id"])["message"]


def test_each_stage_of_a_chain_runs_once_though_they_share_an_idempotency_key(shared):
    kafka, first, second = shared.kafka, shared.sources["first"], shared.sources["second"]
    headers = [("Idempotency-Key", b"once")]
    produce(kafka, first["topic"], [ticket(1), ticket(1)], key=b"k", headers=headers)
    [last] = records_on(kafka, second["results_topic"], 1)
    [between] = records_on(kafka, first["results_topic"], 1)
    first_id = json.loads(between.value())["id"]
    assert (json.loads(last.value())["custom_id"], last.headers()) == (first_id, headers)

    later = {"id": ids.fresh(), "text": "Hi"}
    produce(kafka, second["topic"], [between.value(), later])
    assert later["id"] in answers(kafka, second, 2)
    assert admitted(shared.service, first) == ["1"]
    assert admitted(shared.service, second) == sorted([first_id, later["id"]])


def test_an_aborted_transaction_is_not_run_and_an_open_one_holds_its_partition_alone(
    shared, monkeypatch
):
    monkeypatch.setattr(reader, "STALL_SECONDS", 0)
    kafka, its = shared.kafka, shared.sources["transactions"]
    producer = open_clients.enter_context(
        Producer(options(kafka, **{"transactional.id": its["topic"]}))
    )
    producer.init_transactions(60)

    def begin(number):
        producer.begin_transaction()
        producer.produce(its["topic"], json.dumps(ticket(number)), partition=1)
        producer.flush(30)

    begin(1)
    producer.abort_transaction(30)
    begin(2)
    produce(kafka, its["topic"], [ticket(3)])
    assert answers(kafka, its, 1).keys() == {"3"}
    assert shared.service.http.get(f"/v1/requests/{ids.fresh()}?wait=30").status_code == 404
    producer.commit_transaction(30)
    assert answers(kafka, its, 2).keys() == {"2", "3"}
    assert admitted(shared.service, its) == ["2", "3"]


def test_a_small_results_topic_gets_each_answer_as_whole_as_it_can_and_loses_none(shared):
    kafka, its = shared.kafka, shared.sources["small"]
    produce(kafka, its["topic"], [ticket(99) | {"n": 2}], headers=[("wide", bytes(3000))])
    produce(kafka, its["topic"], [ticket(n) | {"n": 2 if n else 2000} for n in range(10)])
    found = answers(kafka, its, 10)
    assert [number for number, status in found.items() if status["text"] is None] == ["0"]
    assert "99" not in found
    set_topic_config(kafka, its["results_topic"], "max.message.bytes", 100_000)
    assert answers(kafka, its, 11)["99"]["text"]


def test_an_answer_with_no_key_waits_alone_for_a_compacted_topic(shared):
    kafka, its = shared.kafka, shared.sources["compacted"]
    produce(kafka, its["topic"], [ticket(1)])
    owed = "SELECT FROM ledger.outbox WHERE destination = $1 AND tries > 0"
    eventually(lambda: shared.service.sql(owed, its["results_topic"]))
    produce(kafka, its["topic"], [ticket(2)], key=b"k")
    assert answers(kafka, its, 1).keys() == {"2"}
    set_topic_config(kafka, its["results_topic"], "cleanup.policy", "delete")
    assert answers(kafka, its, 2).keys() == {"1", "2"}


def test_a_tenant_pauses_its_own_source_and_knows_of_no_other(shared):
    service, its = shared.service, shared.sources["paused"]
    service.client.pause(source=its["topic"], tenant="sales")
    produce(shared.kafka, its["topic"], [ticket(1)])
    sales, support = (service.client_with(service.new_key(t)) for t in ("sales", "support"))
    eventually(lambda: sales.pause(source=its["topic"]).unfinished == 1)
    with pytest.raises(NotFoundError) as caught:
        support.pause(source=its["topic"][:-1])
    assert its["topic"] not in str(caught.value)
    with pytest.raises(NotFoundError):
        support.pause(source=its["topic"])
    service.client.resume(source=its["topic"], tenant="sales")
    assert answers(shared.kafka, its, 1)["1"]["status"] == "succeeded"


def test_latest_skips_the_history_once_and_nothing_that_comes_later(new_service):
    old, unborn = source(), source()
    service = new_service(without=["intake"], sources=[old, unborn])
    kafka = service.settings.kafka
    create(kafka, old["topic"])
    produce(kafka, old["topic"], [ticket("history")])
    service.run(record_source_starts(service.settings))

    client = admin(kafka)
    client.create_partitions([NewPartitions(old["topic"], 3)])[old["topic"]].result()
    eventually(lambda: len(client.list_topics(timeout=30).topics[old["topic"]].partitions) == 3)
    producer = open_clients.enter_context(Producer(options(kafka)))
    for partition in (0, 2):
        producer.produce(old["topic"], json.dumps(ticket(partition)), partition=partition)
    assert producer.flush(30) == 0
    create(kafka, unborn["topic"])
    produce(kafka, unborn["topic"], [ticket("first")])
    service.run(record_source_starts(service.settings))
    service.start("intake")
    assert answers(kafka, old, 2).keys() == {"0", "2"}
    assert answers(kafka, unborn, 1).keys() == {"first"}

    service.stop("intake")
    client.delete_topics([old["topic"]])[old["topic"]].result()
    eventually(lambda: not exists(kafka, old["topic"]))
    create(kafka, old["topic"])
    produce(kafka, old["topic"], [ticket("anew")])
    service.start("intake")
    eventually(lambda: admitted(service, old) == ["0", "2", "anew"])


def test_a_full_tenant_pauses_its_own_source_and_every_404_stays_one(new_service, monkeypatch):
    monkeypatch.setattr(reader, "MAX_GROUP_RECORDS", 2)
    full, other = source(tenant="support", start="earliest"), source(start="earliest")
    service = new_service(
        without=["replicas"],
        auth="keys",
        tenants={"support": {"max_queued": 3}},
        sources=[full, other, source(tenant="support")],
    )
    kafka = service.settings.kafka
    create(kafka, full["topic"], other["topic"])
    produce(kafka, full["topic"], [ticket(n) for n in range(10)])
    eventually(lambda: len(admitted(service, full)) >= 3)
    produce(kafka, other["topic"], [ticket(n) for n in range(10)])
    eventually(lambda: len(admitted(service, other)) == 10)
    assert len(admitted(service, full)) <= 4
    for http in (service.http, service.http_with(service.new_key("support"))):
        assert http.get(f"/v1/requests/{ids.fresh()}?wait=30").status_code == 404
    assert service.http.get("/readyz").status_code == 200
    service.start("replicas")
    assert len(answers(kafka, full, 10)) == 10


def test_the_example_answers_each_ticket(new_service, tmp_path):
    service = new_service(**yaml.safe_load((EXAMPLE / "settings.yaml").read_text()))
    kafka = service.settings.kafka
    (tmp_path / ".queue-service").mkdir()
    (tmp_path / ".queue-service/dev.json").write_text(json.dumps({"kafka": kafka.servers[0]}))

    def run(script, *arguments):
        command = [sys.executable, "-B", EXAMPLE / script, *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True, timeout=60)

    run("produce.py")
    assert sorted(line.split()[:4] for line in run("consume.py", "3").splitlines()) == [
        [str(number), customer, f"trace-{number}", "succeeded"]
        for number, customer in ((101, "ada"), (102, "bo"), (103, "cy"))
    ]
