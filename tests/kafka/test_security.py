import json
from contextlib import closing

import pytest
import trustme

from queue_service import UnavailableError
from queue_service.kafka import Producer
from queue_service.kafka.errors import KafkaUnavailableError
from queue_service.kafka.reader import open_reader
from queue_service.kafka.records import Record
from queue_service.kafka.topics import OffsetClient, create_topics
from queue_service.kafka.writer import Writer
from queue_service.settings import KafkaSettings, SettingsError, parse_settings
from queue_service.tools.doctor.kafka import check_kafka
from tests.support.doctor import examine, said
from tests.support.fixtures import run
from tests.support.secured_kafka import PASSWORD, secured_kafka, write_identity
from tests.support.service import Service, eventually, simulated


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    """The user `service` has the ACLs that the manual lists, and no others."""
    with secured_kafka(tmp_path_factory.mktemp("secured")) as broker:
        broker.allow("service", "TOPIC", "qs.", "READ", "WRITE", "CREATE", pattern="PREFIXED")
        broker.allow("service", "TOPIC", "qs.", "DESCRIBE_CONFIGS", pattern="PREFIXED")
        broker.allow("service", "GROUP", "qs.intake", "READ")
        broker.allow("onlooker", "TOPIC", "qs.", "DESCRIBE", pattern="PREFIXED")
        run(create_topics(KafkaSettings(**broker.settings(partitions=1))))
        yield broker


async def write(document):
    writer = Writer(KafkaSettings(**document))
    try:
        return await writer.write([Record("qs.dead-letters", None, b"Hi")])
    finally:
        await writer.close()


async def keys_in(settings, topic):
    async with open_reader(settings, {(topic, 0): 0}) as reader:
        return {record.key.decode(): json.loads(record.value) for record in await reader.read(2)}


def test_a_request_runs_from_either_ingress_to_its_record_of_results(
    broker, ledger_url, monkeypatch
):
    document = {"kafka": broker.settings(), "postgres": {"url": ledger_url}, "auth": "none"}
    settings = parse_settings(document | {"models": [simulated()]})
    for name, value in broker.settings().items():
        monkeypatch.setenv(f"QS_KAFKA__{name.upper()}", value)
    with closing(Service(settings)) as service, Producer(url=service.url) as producer:
        results = [ingress.submit("Hi").result(30) for ingress in (service.client, producer)]

        def published():
            found = run(keys_in(settings.kafka, "qs.results"))
            return len(found) == 2 and found

        records = eventually(published)
    assert all(result.text and records[result.id]["text"] == result.text for result in results)


@pytest.mark.parametrize(
    ("protocol", "mechanism"),
    [("SASL_SSL", "PLAIN"), ("SASL_SSL", "SCRAM-SHA-256"), ("SASL_PLAINTEXT", "SCRAM-SHA-512")],
)
async def test_each_mechanism_takes_its_password_and_no_other(broker, protocol, mechanism):
    assert await write(broker.settings(protocol, mechanism)) == []
    with pytest.raises(KafkaUnavailableError, match="refused the user name or the password") as no:
        await write(broker.settings(protocol, mechanism, sasl_password="hunter2"))
    assert "hunter2" not in str(no.value)


async def test_a_client_certificate_with_a_locked_key(broker, tmp_path):
    own = write_identity(broker.authority, tmp_path / "own.pem", "service", b"sesame")
    document = broker.settings("SSL", ssl_certificate_location=own)
    assert await write(document | {"ssl_key_password": "sesame"}) == []
    with pytest.raises(KafkaUnavailableError, match="ssl_key_password is wrong"):
        await write(document)


def at(broker, listener, host="127.0.0.1"):
    return {"bootstrap_servers": f"{host}:{broker.ports[listener]}"}


FAULTS = {
    "not trusted.*ssl_ca_location": lambda b: b.settings(ssl_ca_location=None),
    "another host name.*'localhost'": lambda b: b.settings(**at(b, "SASL_SSL", "localhost")),
    "at localhost.*advertised.listeners": lambda b: b.settings(**at(b, "MISNAMED")),
    "wants a client certificate": lambda b: b.settings("SSL"),
    "expects TLS": lambda b: at(b, "SASL_SSL"),
    "has no TLS": lambda b: b.settings(bootstrap_servers=b.servers),
    "expects SASL": lambda b: at(b, "SASL_PLAINTEXT"),
    "has no SASL": lambda b: b.settings("SASL_PLAINTEXT", bootstrap_servers=b.servers),
    "does not offer this kafka.sasl_mechanism": lambda b: b.settings("SASL_PLAINTEXT", "PLAIN"),
    "Can't read kafka.ssl_ca_location": lambda b: b.settings(ssl_ca_location="/no/such.pem"),
    "holds no certificate": lambda b: b.settings(ssl_ca_location=__file__),
}


@pytest.mark.parametrize("cause", FAULTS)
async def test_a_connection_that_fails_names_its_cause(broker, cause):
    offset_client = OffsetClient(KafkaSettings(**FAULTS[cause](broker)))
    with pytest.raises(KafkaUnavailableError, match=cause):
        await offset_client.ends()
    await offset_client.close()


@pytest.mark.parametrize("user", ["stranger", "onlooker"])
async def test_a_missing_acl_is_named_with_its_topic(broker, user):
    document = broker.settings(user=user)
    with pytest.raises(KafkaUnavailableError, match=r"ACLs deny .* qs\.dead-letters"):
        await write(document)
    with pytest.raises(KafkaUnavailableError, match=r"ACLs .* create other\.requests"):
        await create_topics(KafkaSettings(**document), ["other.requests"])


async def test_a_reader_without_the_right_is_told_so(broker):
    with pytest.raises(KafkaUnavailableError, match=r"ACLs deny .* qs\.results"):
        await keys_in(KafkaSettings(**broker.settings(user="onlooker")), "qs.results")
    offset_client = OffsetClient(KafkaSettings(**broker.settings(user="stranger")))
    with pytest.raises(KafkaUnavailableError, match=r"topic qs\.accepted: its ACLs deny"):
        await offset_client.ends()
    await offset_client.close()


async def test_doctor_names_the_acls_that_a_user_lacks(broker):
    async def findings_as(user, **changes):
        settings = parse_settings({"kafka": broker.settings(user=user, **changes)})
        return await examine(check_kafka(settings, is_dev=True))

    assert {finding.status for finding in await findings_as("service")} == {"ok"}
    for user in ("stranger", "onlooker"):
        findings = await findings_as(user)
        assert said(findings, "failed").keys() == {"kafka.acls"}
        assert "lacks Read on qs.accepted" in said(findings, "failed")["kafka.acls"]
        assert "Write on qs.accepted" in said(findings, "failed")["kafka.acls"]
        assert "group qs.intake" in said(findings, "warning")["kafka.acls"]
    misnamed = await findings_as("service", **at(broker, "MISNAMED"))
    assert "1 of 1 brokers can't be used" in said(misnamed, "failed")["kafka"]


async def test_topics_that_exist_need_no_right_to_create(broker):
    assert await create_topics(KafkaSettings(**broker.settings(user="onlooker"))) is None


async def test_a_running_client_takes_a_new_certificate_at_its_next_connection(broker, tmp_path):
    own = write_identity(broker.authority, tmp_path / "own.pem", "stranger")
    offset_client = OffsetClient(
        KafkaSettings(**broker.settings("SSL", ssl_certificate_location=own))
    )

    async def is_allowed_after_a_break():
        async with offset_client._connection.use() as client:
            for connection in list(client._conns.values()):
                connection.close()
        return not (await offset_client.starts()).errors

    assert not await is_allowed_after_a_break()
    write_identity(broker.authority, tmp_path / "own.pem", "service")
    assert await is_allowed_after_a_break()
    (tmp_path / "own.pem").write_text("half of a rotation")
    assert await is_allowed_after_a_break()
    write_identity(trustme.CA(), tmp_path / "own.pem", "service")
    with pytest.raises(KafkaUnavailableError, match="wants a client certificate"):
        await is_allowed_after_a_break()
    await offset_client.close()


def test_the_producer_does_not_repeat_a_wrong_password(broker, monkeypatch):
    monkeypatch.setattr("queue_service.kafka.producer.backoff", lambda *_, **__: pytest.fail())
    with Producer(**broker.settings(sasl_password="wrong")) as producer:
        with pytest.raises(UnavailableError, match="refused the user name or the password"):
            producer.submit("Hi")


@pytest.mark.parametrize(
    ("security", "fault"),
    [
        ({"sasl_password": PASSWORD}, "sasl_password needs security_protocol SASL_SSL"),
        ({"security_protocol": "sasl_ssl", "sasl_password": PASSWORD}, "needs sasl_mechanism"),
        ({"ssl_ca_location": "ca.pem"}, "ssl_ca_location needs security_protocol SSL"),
        ({"security_protocol": "SSL", "ssl_key_location": "k"}, "needs ssl_certificate_location"),
        ({"sasl_pasword": PASSWORD}, "sasl_password"),
        ({"partitions": 3}, "Unknown argument 'partitions'"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(security, fault):
    with pytest.raises(SettingsError, match=fault) as refusal:
        Producer(**security)
    assert PASSWORD not in str(refusal.value)
