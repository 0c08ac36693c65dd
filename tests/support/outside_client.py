"""Kafka as another system sees it, through librdkafka, which shares no code with our client."""

import json
import secrets
from contextlib import ExitStack

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    OffsetSpec,
)

from tests.support.service import eventually

open_clients = ExitStack()
"""Closed after each test. A client left open prints errors once its broker has stopped."""


def options(kafka, **more):
    return {"bootstrap.servers": kafka.bootstrap_servers, "broker.address.family": "v4"} | more


def admin(kafka):
    return open_clients.enter_context(AdminClient(options(kafka)))


def produce(kafka, topic, values, *, config=None, **record):
    """Write to partition 0, so that the order is known. A dict is written as JSON."""
    producer = Producer(options(kafka) | {"message.max.bytes": 64 << 20} | (config or {}))
    errors = []
    for value in values:
        data = json.dumps(value) if isinstance(value, dict) else value
        producer.produce(
            topic, data, partition=0, on_delivery=lambda e, _: errors.append(e), **record
        )
    assert producer.flush(30) == 0
    producer.close()
    assert errors == [None] * len(values)


def consume(kafka, topic, count):
    """The topic's records from the start, once there are at least `count`."""
    consumer = Consumer(options(kafka, **{"group.id": secrets.token_hex(4)}))
    found = []

    def poll():
        found.extend(record for record in consumer.consume(500, 0.1) if not record.error())
        return len(found) >= count

    try:
        consumer.assign(
            [TopicPartition(topic, p, OFFSET_BEGINNING) for p in range(kafka.partitions)]
        )
        eventually(poll)
    finally:
        consumer.close()
    return found


def set_topic_config(kafka, topic, name, value):
    client = admin(kafka)
    entry = ConfigEntry(name, str(value), incremental_operation=AlterConfigOpType.SET)
    change = ConfigResource("topic", topic, incremental_configs=[entry])

    def in_force():
        [described] = client.describe_configs([ConfigResource("topic", topic)]).values()
        return described.result()[entry.name].value == entry.value

    client.incremental_alter_configs([change])[change].result()
    eventually(in_force)


def is_empty(kafka, topic):
    """Whether the topic exists, and has never had a record."""
    client = admin(kafka)
    asked = {TopicPartition(topic, p): OffsetSpec.latest() for p in range(kafka.partitions)}
    try:
        return all(end.result().offset == 0 for end in client.list_offsets(asked).values())
    except KafkaException:
        return False
