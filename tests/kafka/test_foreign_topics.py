"""On a broker that is set up as other people's are: it has ACLs, and creates topics when asked."""

import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    NewTopic,
    ResourcePatternType,
    ResourceType,
)
from structlog.testing import capture_logs

from queue_service.kafka.topics import create_topics
from queue_service.protocol import ids
from queue_service.settings import parse_settings
from queue_service.tools.local.children import children_of
from queue_service.tools.local.folder import DataFolder
from queue_service.tools.local.kafka import BROKER_SETTINGS, Kafka
from tests.support.fixtures import run
from tests.support.outside_client import admin, consume, produce
from tests.support.service import Service, eventually, simulated

THEIR_SETTINGS = {
    "auto.create.topics.enable": "true",
    "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "allow.everyone.if.no.acl.found": "true",
}


@pytest.fixture
def servers(tmp_path, monkeypatch):
    with children_of(DataFolder(tmp_path)) as children:
        with monkeypatch.context() as patch:
            patch.setattr(
                "queue_service.tools.local.kafka.BROKER_SETTINGS", BROKER_SETTINGS | THEIR_SETTINGS
            )
            broker = Kafka(children)
            run(broker.start())
        yield broker.servers


def denial(kind, topic):
    rule = ("User:*", "*", AclOperation.ALL, AclPermissionType.DENY)
    return kind(ResourceType.TOPIC, topic, ResourcePatternType.LITERAL, *rule)


@pytest.mark.long
def test_a_missing_or_forbidden_topic_is_logged_left_alone_and_harms_no_other(servers, new_ledger):
    sources = [
        {"topic": "secret", "results_topic": "answers"},
        {"topic": "absent"},
        {"topic": "deleted"},
        {"topic": "muted", "results_topic": "closed"},
        {"topic": "open", "results_topic": "answers"},
    ]
    settings = parse_settings(
        {
            "kafka": {"bootstrap_servers": servers, "partitions": 1},
            "postgres": {"url": new_ledger()},
            "auth": "none",
            "models": [simulated()],
            "sources": sources,
        }
    )
    kafka, client = settings.kafka, admin(settings.kafka)
    run(create_topics(kafka))
    theirs = [NewTopic(topic, 1, 1) for topic in ("secret", "deleted", "muted", "open")]
    for made in client.create_topics(theirs).values():
        made.result()
    produce(kafka, "secret", [{"prompt": "history"}])
    for made in client.create_acls([denial(AclBinding, t) for t in ("secret", "closed")]).values():
        made.result()
    eventually(lambda: "secret" not in client.list_topics(timeout=30).topics)

    def is_read(topic):
        return service.sql("SELECT FROM ledger.positions WHERE topic = $1", topic)

    def is_logged(words):
        return any(words in entry.get("cause", "") for entry in logs)

    with capture_logs() as logs:
        service = Service(settings)
        try:
            eventually(lambda: all(map(is_read, ("deleted", "muted", "open"))))
            client.delete_topics(["deleted"])["deleted"].result()
            produce(kafka, "muted", [{"prompt": "Hi"}])
            eventually(lambda: any(entry.get("job") == "results topic closed" for entry in logs))
            produce(kafka, "open", [{"prompt": "Hi"}])
            assert len(consume(kafka, "answers", 1)) == 1
            assert service.client.submit("Hi").result(30).text
            assert len(consume(kafka, kafka.results_topic, 1)) == 1
            assert service.http.get("/readyz").status_code == 200
            assert service.http.get(f"/v1/requests/{ids.fresh()}?wait=30").status_code == 404
            assert is_logged("TOPIC_AUTHORIZATION_FAILED for the topic secret")
            assert is_logged("no topic absent")
            eventually(lambda: is_logged("no topic deleted"))

            client.delete_acls([denial(AclBindingFilter, t) for t in ("secret", "closed")])
            eventually(lambda: is_read("secret"))
            eventually(lambda: "closed" in client.list_topics(timeout=30).topics)
            assert len(consume(kafka, "closed", 1)) == 1
            assert not service.sql("SELECT FROM ledger.requests WHERE source = 'secret'")
        finally:
            service.close()
    assert {"absent", "deleted"}.isdisjoint(client.list_topics(timeout=30).topics)
