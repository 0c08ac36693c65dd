"""On three brokers: a hosted cluster's policy, lost brokers, and unclean elections."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from confluent_kafka import ElectionType
from confluent_kafka.admin import ConfigResource
from structlog.testing import capture_logs

from queue_service import QueueServiceError
from queue_service.kafka import Producer
from queue_service.kafka.errors import KafkaRefusedError
from queue_service.kafka.records import Record
from queue_service.kafka.topics import OffsetClient, create_topics
from queue_service.kafka.writer import Writer
from queue_service.protocol import ids
from queue_service.settings import KafkaSettings, parse_settings
from queue_service.tools.doctor.kafka import check_kafka
from tests.support.doctor import examine, said
from tests.support.fixtures import run
from tests.support.kafka_cluster import frozen, kafka_cluster
from tests.support.outside_client import produce
from tests.support.service import Service, eventually, simulated

pytestmark = [pytest.mark.long, pytest.mark.timeout(300)]

API_ONLY = ("intake", "delivery", "upkeep", "batches", "replicas")


@pytest.fixture(scope="module")
def brokers(tmp_path_factory):
    with kafka_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def cluster(brokers):
    brokers.start_all()
    return brokers


@pytest.fixture
def new_settings(cluster, new_ledger):
    def create(prefix, **more):
        kafka = {"bootstrap_servers": cluster.servers, "topic_prefix": prefix, "partitions": 1}
        document = {"kafka": kafka | more, "postgres": {"url": new_ledger()}, "auth": "none"}
        return parse_settings(document | {"models": [simulated()]})

    return create


def create_and_describe(cluster, kafka):
    run(create_topics(kafka))
    client = cluster.admin()

    def describe():
        """Any broker may answer, and each learns of a new topic in its own time."""
        [found] = client.describe_configs([ConfigResource("topic", kafka.accepted_topic)]).values()
        return None if found.exception(30) else found.result()

    eventually(lambda: client.list_topics(timeout=30).topics.keys() >= set(kafka.topics))
    config = eventually(describe)
    names = ("max.message.bytes", "unclean.leader.election.enable", "min.insync.replicas")
    return tuple(config[name].value for name in names)


@pytest.mark.parametrize(("prefix", "limit"), [("open", 32 << 20), ("terse", 4 << 20)])
def test_topics_take_what_the_policy_allows_and_no_unclean_election(
    cluster, new_settings, prefix, limit
):
    settings = new_settings(prefix)
    assert create_and_describe(cluster, settings.kafka) == (str(limit), "false", "2")
    findings = run(examine(check_kafka(settings, is_dev=False)))
    assert "kafka.elections" not in said(findings, "warning")


def test_the_service_works_within_a_hosted_clusters_policy(cluster, new_settings):
    with pytest.raises(KafkaRefusedError, match=r"policy refuses .* factor must be 3"):
        run(create_topics(new_settings("cloud", replication_factor=2).kafka))
    settings = new_settings("cloud")
    assert create_and_describe(cluster, settings.kafka) == ("8388608", "true", "2")
    warnings = said(run(examine(check_kafka(settings, is_dev=False))), "warning")
    assert "cloud.accepted" in warnings["kafka.elections"]
    assert "8,388,608 bytes" in warnings["kafka.records"]
    with (
        closing(Service(settings, without=["replicas"])) as service,
        Producer(cluster.servers, topic_prefix="cloud", url=service.url) as producer,
    ):
        for ingress in (service.client, producer):
            handle = ingress.submit("a" * 8_000_000)
            eventually(lambda handle=handle: handle.status().status == "queued")
            with pytest.raises(QueueServiceError, match="limit of 8,388,608 bytes") as refusal:
                ingress.submit("a" * 9_000_000)
            assert refusal.value.code == "request_too_large"


async def test_a_write_to_a_silent_broker_moves_to_the_new_leader(cluster, monkeypatch):
    # No timeout can come to its help.
    monkeypatch.setattr("queue_service.kafka.connection.DEADLINE_SECONDS", 600)
    monkeypatch.setattr("queue_service.kafka.writer.DEADLINE_SECONDS", 60)
    await asyncio.to_thread(cluster.create, ["silent"], [2, 3])
    writer = Writer(KafkaSettings(bootstrap_servers=cluster.servers))
    assert await writer.write([Record("silent", None, b"before")]) == []
    with frozen(cluster.nodes[2]):
        assert await writer.write([Record("silent", None, b"after")]) == []
    await writer.close()


def test_a_broker_that_is_cut_off_hides_no_request_from_the_barrier(cluster, new_settings):
    kafka = new_settings("cut-off").kafka
    topic, first = kafka.accepted_topic, KafkaSettings(bootstrap_servers=cluster.nodes[1].servers)
    cluster.create([topic], [3, 2])

    async def end_through(servers):
        offset_client = OffsetClient(KafkaSettings(bootstrap_servers=servers), [topic])
        try:
            return (await offset_client.ends())[topic, 0].offset
        finally:
            await offset_client.close()

    cluster.nodes[3].link.cut()
    try:
        cluster.wait_for([topic], 2, [2])
        produce(first, topic, [b"accepted by the new leader"])
        assert cluster.nodes[3].leaders([topic]) == [(3, {2, 3})]
        assert [run(end_through(cluster.nodes[3].servers)) for _ in range(20)] == [1] * 20
    finally:
        cluster.nodes[3].link.restore()


def stop_idle_polls(monkeypatch):
    """An idle intake then meets a new leader in a fetch, before any poll has told it of one."""
    monkeypatch.setattr("queue_service.consumers.intake.pace._IDLE_SHARE", 1e6)
    monkeypatch.setattr("queue_service.consumers.intake.pace.MAX_IDLE_SECONDS", 1e6)


@contextmanager
def suspended(service):
    """As if its process were stopped. It keeps its connections and all that it has in memory."""
    is_held, is_released = threading.Event(), threading.Event()

    async def hold():
        is_held.set()
        is_released.wait()

    with ThreadPoolExecutor() as pool:
        pool.submit(service.run, hold())
        is_held.wait()
        try:
            yield
        finally:
            is_released.set()


def test_requests_after_an_unclean_election_are_admitted_and_never_404(
    cluster, new_settings, monkeypatch, request
):
    stop_idle_polls(monkeypatch)
    monkeypatch.setattr("queue_service.kafka.reader.STALL_SECONDS", 1e6)
    apis, intakes = {}, {}
    for name in ("running", "suspended", "down"):
        settings = new_settings(name)
        cluster.create([f"{name}.accepted"], [2, 3])
        cluster.create(settings.kafka.topics[1:], [1])
        apis[name] = Service(settings, without=API_ONLY)
        request.addfinalizer(apis[name].close)
        intakes[name] = Service(settings, without=API_ONLY[1:])
        request.addfinalizer(intakes[name].close)
    topics = [f"{name}.accepted" for name in apis]

    def submit(count):
        return [api.client.submit("Hi") for api in apis.values() for _ in range(count)]

    def are_admitted(handles):
        return all(handle.status().status == "queued" for handle in handles)

    def cuts():
        errors = [entry for entry in logs if entry["log_level"] == "error"]
        return sorted((*entry["partition"], entry["cut_at"]) for entry in errors)

    with capture_logs() as logs:
        kept = submit(2)
        cluster.nodes[3].kill()
        cluster.wait_for(topics, 2, [2])
        lost = submit(3)
        eventually(lambda: are_admitted(kept + lost))
        intakes["down"].stop("intake")
        with suspended(intakes["suspended"]):
            cluster.nodes[2].kill()
            run(cluster.nodes[3].start())
            cluster.wait_for(topics, 3, [3])
            after = submit(3)  # Each log now ends where intake had left it.
            assert {handle.status().status for handle in after[3:]} == {"pending"}
            after += submit(2)
        intakes["down"].start("intake")
        eventually(lambda: are_admitted(after))
    assert cuts() == [(topic, 0, 2) for topic in sorted(topics)]
    for api in apis.values():
        assert api.http.get(f"/v1/requests/{ids.fresh()}?wait=30").status_code == 404


def test_a_clean_election_reads_nothing_twice(cluster, new_settings, monkeypatch):
    settings = new_settings("clean")
    cluster.create(settings.kafka.topics, [2, 3])
    with capture_logs() as logs, closing(Service(settings)) as service:
        assert service.client.submit("Hi").result(30).text
        cluster.nodes[2].ask_to_stop()
        eventually(lambda: not cluster.nodes[2].is_running)
        cluster.wait_for(settings.kafka.topics, 3, [3])
        # With no new record, intake must still vouch for its positions under the new leader.
        assert service.http.get(f"/v1/requests/{ids.fresh()}?wait=30").status_code == 404
        assert service.client.submit("Hi").result(30).text

        stop_idle_polls(monkeypatch)
        cluster.start_all()
        cluster.wait_for(settings.kafka.topics, 3, [2, 3])
        cluster.admin().elect_leaders(ElectionType.PREFERRED).result(30)
        cluster.wait_for(settings.kafka.topics, 2, [2, 3])
        assert service.client.submit("Hi").result(30).text
        assert service.http.get(f"/v1/requests/{ids.fresh()}?wait=30").status_code == 404
    assert not [entry for entry in logs if "partition" in entry]
