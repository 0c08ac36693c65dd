import json
import os
import secrets
import subprocess
import sys

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition
from structlog.testing import capture_logs

from queue_service.consumers.intake.consumer import Intake
from queue_service.consumers.intake.throttle import Throttle
from queue_service.kafka import reader
from queue_service.kafka.topics import create_topics
from queue_service.protocol import ids
from tests.support.outside_client import (
    admin,
    consume,
    is_empty,
    open_clients,
    options,
    produce,
    set_topic_config,
)
from tests.support.service import eventually


def send(service, *values, **more):
    kafka = service.settings.kafka
    produce(kafka, kafka.requests_topic, values, **more)


def keyed(**fields):
    return {"idempotency_key": secrets.token_hex(4)} | fields


def handle_of(service, envelope):
    return service.client.get(ids.from_key("default", envelope["idempotency_key"]))


def results(service, count):
    kafka = service.settings.kafka
    records = consume(kafka, kafka.results_topic, count)
    assert all(json.loads(r.value())["id"] == r.key().decode() for r in records)
    return [json.loads(record.value()) for record in records]


def test_any_client_writes_envelopes_and_reads_results(new_service):
    service = new_service()
    send(service, *[{"prompt": "Hi", "custom_id": "same"}] * 2)
    first, second = results(service, 2)
    assert first["id"] != second["id"]
    assert (first["status"], first["custom_id"]) == ("succeeded", "same")
    assert first == service.http.get(f"/v1/requests/{first['id']}").json()
    eventually(lambda: not service.sql("SELECT FROM ledger.outbox"))


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
def test_every_codec_is_read(service, codec):
    envelope = keyed(prompt="Hi " * 500)
    send(service, envelope, config={"compression.type": codec})
    assert handle_of(service, envelope).result(30).text


@pytest.mark.parametrize("timestamp", [1, 2**62])
def test_a_nonsensical_timestamp_does_no_harm(service, timestamp):
    kafka = service.settings.kafka
    set_topic_config(kafka, kafka.requests_topic, "message.timestamp.after.max.ms", 2**63 - 1)
    envelope = keyed(prompt="Hi", expires_in=60)
    send(service, envelope, timestamp=timestamp)
    assert handle_of(service, envelope).wait(30).status == "succeeded"


def test_a_key_is_one_request_by_kafka_header_or_by_rest(service):
    send(service, {"prompt": "Hi"}, headers={"Idempotency-Key": "both"})
    status = handle_of(service, {"idempotency_key": "both"}).result(30)
    assert service.client.submit("Hi", idempotency_key="both").status() == status


def test_a_record_that_is_not_a_request_goes_to_the_dead_letters_and_reading_goes_on(new_service):
    service = new_service()
    kafka = service.settings.kafka
    junk = {
        b"\xff not json": "Not JSON",
        None: "no value",
        b"[1]": "an array",
        b'{"promt": 1}': "prompt",
    }
    after = keyed(prompt="Hi")
    send(service, *junk, after, key=b"k", headers={"trace": "t"})
    produce(kafka, kafka.accepted_topic, [{"prompt": "Hi", "tenant": "forged"}])
    assert handle_of(service, after).result(30).text

    letters = consume(kafka, kafka.dead_letters_topic, len(junk) + 1)
    by_value = {letter.value(): dict(letter.headers()) for letter in letters}
    for offset, (value, reason) in enumerate(junk.items()):
        headers = by_value.pop(value)
        assert reason in headers["qs-reason"].decode()
        assert headers["qs-topic"].decode() == kafka.requests_topic
        assert (int(headers["qs-offset"]), headers["trace"]) == (offset, b"t")
    [forged] = by_value.values()
    assert forged["qs-topic"].decode() == kafka.accepted_topic
    assert len(list(service.client.list())) == 1


@pytest.mark.parametrize(
    ("fault", "code", "said"),
    [
        ({"prompt": "\ud83d"}, "invalid_request", "half of a character"),
        ({"max_token": 1}, "invalid_request", "max_tokens"),
        ({"model": "chta"}, "model_not_found", "chat"),
        ({"metadata": {"x": float("inf")}}, "invalid_request", "metadata.x"),
        ({"prompt": "a" * (17 << 20)}, "request_too_large", "16 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_request_fails_alone_and_its_sender_hears(
    service, new_receiver, fault, code, said
):
    receiver = new_receiver()
    faulty, sound = (
        keyed(prompt="Hi", custom_id="c", webhook=receiver.url) | fault,
        keyed(prompt="Hi"),
    )
    send(service, faulty, sound)
    status = handle_of(service, faulty).wait(30)
    assert (status.status, status.custom_id, status.error.code) == ("failed", "c", code)
    assert said in status.error.message
    assert handle_of(service, sound).result(30).text
    assert json.loads(eventually(lambda: receiver.received)[0].body)["type"] == "request.failed"


def test_records_too_large_for_their_topic_are_cut_short_and_block_nothing(new_service):
    service = new_service()
    kafka = service.settings.kafka
    for topic in (kafka.dead_letters_topic, kafka.results_topic):
        set_topic_config(kafka, topic, "max.message.bytes", 150_000)
    send(service, b"x" * 200_000, {"prompt": "Hi", "max_tokens": 50_000, "ignore_eos": True})
    [letter] = consume(kafka, kafka.dead_letters_topic, 1)
    [result] = consume(kafka, kafka.results_topic, 1)
    assert (
        dict(letter.headers())["qs-truncated"] == dict(result.headers())["qs-truncated"] == b"true"
    )
    status = json.loads(result.value())
    assert (status["status"], status["text"]) == ("succeeded", None)
    assert len(service.client.get(status["id"]).status().text) > 50_000


def test_an_aborted_transaction_is_not_run_and_the_barrier_passes_it(service):
    kafka = service.settings.kafka
    producer = open_clients.enter_context(
        Producer(options(kafka, **{"transactional.id": kafka.topic_prefix}))
    )
    producer.init_transactions(60)
    committed, aborted = keyed(prompt="Hi"), keyed(prompt="Hi")
    for envelope, end in (
        (committed, producer.commit_transaction),
        (aborted, producer.abort_transaction),
    ):
        producer.begin_transaction()
        producer.produce(kafka.requests_topic, json.dumps(envelope), partition=0)
        producer.flush(30)
        end(30)
    assert handle_of(service, committed).result(30).text
    path = f"/v1/requests/{handle_of(service, aborted).id}"
    assert service.http.get(path, params={"wait": 30}).status_code == 404


def test_a_replay_of_the_whole_log_changes_nothing(new_service):
    service = new_service()
    send(service, {"prompt": "a"}, {"prompt": "b", "seed": "bad"})
    results(service, 2)
    before = list(service.client.list())
    service.stop("intake")
    service.sql("DELETE FROM ledger.positions")
    service.start("intake")
    eventually(lambda: service.sql("SELECT FROM ledger.positions WHERE next_offset = 2"))
    assert list(service.client.list()) == before


@pytest.mark.parametrize("intake_runs", [True, False])
def test_a_recreated_topic_is_read_from_its_start(new_service, intake_runs):
    service = new_service()
    kafka = service.settings.kafka
    send(service, *[{"prompt": "Hi"}] * 3)
    results(service, 3)
    if not intake_runs:
        service.stop("intake")
    client = admin(kafka)
    client.delete_topics([kafka.requests_topic])[kafka.requests_topic].result()
    if not intake_runs:
        service.run(create_topics(kafka))
    eventually(lambda: is_empty(kafka, kafka.requests_topic))

    first = keyed(prompt="Hi")
    send(service, first, *[{"prompt": "Hi"}] * 2)
    if not intake_runs:
        # The old position equals the new end, which must not pass for having read it.
        assert handle_of(service, first).status().status == "pending"
        service.start("intake")
    assert len({status["id"] for status in results(service, 6)}) == 6


def test_records_that_kafka_deleted_unread_are_logged_as_an_error(new_service):
    service = new_service()
    kafka = service.settings.kafka
    send(service, {"prompt": "read"})
    results(service, 1)
    service.stop("intake")
    kept = keyed(prompt="kept")
    send(service, {"prompt": "lost"}, kept)
    client = admin(kafka)
    [deletion] = client.delete_records([TopicPartition(kafka.requests_topic, 0, 2)]).values()
    deletion.result()
    with capture_logs() as logs:
        service.start("intake")
        assert handle_of(service, kept).result(30).text
    assert [entry["lost"] for entry in logs if entry["log_level"] == "error"] == [1]


def test_a_record_of_a_newer_version_holds_its_partition_alone(new_service):
    service = new_service()
    kafka = service.settings.kafka
    produce(kafka, kafka.accepted_topic, [{"version": 2}, b"behind it"])
    other = keyed(prompt="Hi")
    send(service, other)
    assert handle_of(service, other).result(30).text
    assert service.client.get(ids.fresh()).status().status == "pending"
    held = "SELECT next_offset FROM ledger.positions WHERE topic = $1 AND partition = 0"
    assert service.sql(held, kafka.accepted_topic)[0][0] == 0
    assert is_empty(kafka, kafka.dead_letters_topic)


def test_several_intakes_share_the_partitions(new_service):
    service = new_service(workers={"intakes": 2})
    handles = [service.client.submit("Hi", idempotency_key=str(i)) for i in range(20)]
    read = "SELECT DISTINCT partition FROM ledger.positions"
    assert [row[0] for row in eventually(lambda: service.sql(read))] == [0]
    service.add("second", Intake(service.settings, service.database, index=1))
    assert all(handle.result(30).text for handle in handles)


def test_lag_monitors_see_how_far_intake_is(new_service):
    service = new_service()
    kafka = service.settings.kafka
    send(service, *[{"prompt": "Hi"}] * 3)
    monitor = Consumer(options(kafka, **{"group.id": f"{kafka.topic_prefix}.intake"}))
    try:
        partition = TopicPartition(kafka.requests_topic, 0)
        assert eventually(lambda: monitor.committed([partition], 30)[0].offset == 3)
    finally:
        monitor.close()


def test_a_consumer_that_has_stopped_fetching_is_replaced(new_service, monkeypatch):
    made = []

    class Watched(reader.AIOKafkaConsumer):
        async def start(self):
            await super().start()
            made.append(self)

    monkeypatch.setattr(reader, "AIOKafkaConsumer", Watched)
    monkeypatch.setattr(reader, "STALL_SECONDS", 0.5)
    service = new_service()
    service.client.submit("Hi").result(30)
    fetching = made[0]._fetcher._fetch_task
    fetching.get_loop().call_soon_threadsafe(fetching.cancel)
    eventually(fetching.done)
    # A fetch that was under way may still bring the first.
    assert all(service.client.submit("Hi").result(30).text for _ in range(2))
    assert len(made) > 1


LATIN_HEADER = """
import asyncio, sys
from aiokafka import AIOKafkaProducer

class Latin(str):
    def encode(self, *_):
        return str.encode(self, "latin-1")

async def main(servers, topic):
    options = {"linger_ms": 200, "compression_type": "gzip"}
    async with AIOKafkaProducer(bootstrap_servers=servers, **options) as p:
        for name, value in [("a", b'{"prompt": "a"}'), (Latin("caf\\xe9"), b'{"prompt": "b"}'),
                            (Latin("caf\\xe9"), b"junk")]:
            await p.send(topic, value, partition=0, headers=[(name, b"v")])

asyncio.run(main(*sys.argv[1:]))
"""


def test_a_header_name_that_is_not_utf8_harms_nothing_in_its_batch(new_service):
    service = new_service()
    kafka = service.settings.kafka
    # Only aiokafka's pure-Python writer can be made to send such a name.
    command = [sys.executable, "-c", LATIN_HEADER, kafka.bootstrap_servers, kafka.requests_topic]
    subprocess.run(command, env=os.environ | {"AIOKAFKA_NO_EXTENSIONS": "1"}, check=True)
    assert [status["status"] for status in results(service, 2)] == ["succeeded"] * 2
    [letter] = consume(kafka, kafka.dead_letters_topic, 1)
    assert dict(letter.headers())["caf\ufffd"] == b"v"


def test_a_dead_letter_that_cannot_be_written_holds_its_partition_alone(new_service, monkeypatch):
    monkeypatch.setattr("queue_service.consumers.intake.consumer.HOLD_SECONDS", 2)
    service = new_service(kafka={"create_topics": False})
    kafka = service.settings.kafka
    client = admin(kafka)
    client.delete_topics([kafka.dead_letters_topic])[kafka.dead_letters_topic].result()
    eventually(lambda: kafka.dead_letters_topic not in client.list_topics(timeout=30).topics)
    with capture_logs() as logs:
        send(service, b"junk")
        eventually(lambda: any(entry.get("topic") == kafka.dead_letters_topic for entry in logs))
    assert service.client.submit("Hi").result(30).text
    service.run(create_topics(kafka))
    eventually(lambda: kafka.dead_letters_topic in client.list_topics(timeout=30).topics)
    assert consume(kafka, kafka.dead_letters_topic, 1)[0].value() == b"junk"


def test_a_record_that_breaks_our_own_code_is_a_dead_letter(new_service, monkeypatch):
    monkeypatch.setattr("queue_service.consumers.intake.consumer.accept", lambda *_: 1 / 0)
    service = new_service()
    send(service, {"prompt": "Hi"})
    [letter] = consume(service.settings.kafka, service.settings.kafka.dead_letters_topic, 1)
    assert b"ZeroDivisionError" in dict(letter.headers())["qs-reason"]
    assert service.client.submit("Hi").result(30).text


def test_a_full_backlog_pauses_the_requests_topic_alone_until_there_is_room(
    new_service, monkeypatch
):
    readers, apply = [], Throttle.apply

    async def watched(self, current):
        await apply(self, current)
        if self.topic == kafka.requests_topic:  # The module's shared service has one too.
            readers.append(current)

    monkeypatch.setattr(reader, "MAX_GROUP_RECORDS", 10)
    monkeypatch.setattr(reader, "STALL_SECONDS", 0.5)
    monkeypatch.setattr("queue_service.consumers.intake.consumer.POLL_SECONDS", 0.1)
    service = new_service(without=["replicas", "intake"], tenants={"default": {"max_queued": 15}})
    by_rest, last = service.client.submit("Hi"), keyed(prompt="Hi")
    send(service, *[{"prompt": "Hi"}] * 59, last)
    kafka = service.settings.kafka
    monkeypatch.setattr(Throttle, "apply", watched)

    read = "SELECT sum(next_offset) FROM ledger.positions WHERE topic = $1"

    def admitted():
        return service.sql("SELECT count(*) FROM ledger.requests")[0][0]

    with capture_logs() as logs:
        service.start("intake")
        eventually(lambda: admitted() >= 15 and by_rest.status().status == "queued")
        produce(kafka, kafka.accepted_topic, [b"read during the pause"])
        assert consume(kafka, kafka.dead_letters_topic, 1)
        eventually(lambda: service.sql(read, kafka.accepted_topic)[0][0] == 2)
        readers.clear()
        assert handle_of(service, last).status().status == "pending"
        eventually(lambda: len(readers) > 10)
        assert len(set(readers)) == 1
        assert admitted() <= 15 + 10

        service.start("replicas")
        assert len({status["id"] for status in results(service, 61)}) == 61
    assert by_rest.result(30).text
    assert [entry["topic"] for entry in logs if "max_queued" in entry] == [kafka.requests_topic]


def test_a_batch_that_expands_beyond_the_limit_is_one_dead_letter(new_service):
    service = new_service()
    kafka = service.settings.kafka
    large = {"batch.size": 100 << 20, "message.max.bytes": 100 << 20, "linger.ms": 60_000}
    producer = open_clients.enter_context(
        Producer(options(kafka, **large, **{"compression.type": "zstd"}))
    )
    producer.list_topics(kafka.requests_topic, 30)
    for _ in range(70):
        producer.produce(kafka.requests_topic, bytes(1 << 20), partition=0)
    assert producer.flush(30) == 0
    after = keyed(prompt="Hi")
    send(service, after)
    assert handle_of(service, after).result(30).text
    [letter] = consume(kafka, kafka.dead_letters_topic, 1)
    assert b"0 to 69 expands beyond the limit of 64 MiB" in dict(letter.headers())["qs-reason"]


async def test_many_compressed_batches_are_read_a_few_at_a_time(service):
    kafka = service.settings.kafka
    at = (kafka.results_topic, 0)
    values = [b"%d" % n * 100_000 for n in range(10)]
    produce(kafka, at[0], values, config={"compression.type": "lz4", "batch.num.messages": 1})
    found = []
    async with reader.open_reader(kafka, {at: 0}, max_bytes=250_000) as opened:
        while values[-1] not in found:
            group = [record.value for record in await opened.read(1) if record.value in values]
            assert len(group) <= 3
            found += group
    assert found == values
