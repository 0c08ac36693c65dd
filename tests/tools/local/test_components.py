"""Kafka and Postgres, as the tests and `dev` get them."""

import asyncio
import os
import uuid
from urllib.parse import urlsplit

import asyncpg
import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from queue_service.tools.local.children import children_of
from queue_service.tools.local.folder import DataFolder
from queue_service.tools.local.kafka import Kafka
from tests.support.fixtures import run


async def test_kafka_carries_a_huge_record_from_a_transaction_to_a_group(kafka_servers):
    topic, value = f"huge-{uuid.uuid4()}", os.urandom(33 << 20)
    admin = AIOKafkaAdminClient(bootstrap_servers=kafka_servers)
    await admin.start()
    await admin.create_topics([NewTopic(topic, 1, 1)])
    await admin.close()
    producer = AIOKafkaProducer(
        bootstrap_servers=kafka_servers, transactional_id=topic, max_request_size=40 << 20
    )
    async with producer, producer.transaction():
        await producer.send_and_wait(topic, value)
    async with AIOKafkaConsumer(
        topic,
        bootstrap_servers=kafka_servers,
        group_id=topic,
        auto_offset_reset="earliest",
        isolation_level="read_committed",
    ) as consumer:
        assert (await consumer.getone()).value == value


async def test_postgres_lets_in_only_those_with_its_password(postgres_url):
    connection = await asyncpg.connect(postgres_url)
    assert await connection.fetchval("SHOW is_superuser") == "on"
    await connection.close()
    with pytest.raises(asyncpg.InvalidPasswordError):
        await asyncpg.connect(postgres_url.replace(f":{urlsplit(postgres_url).password}@", ":x@"))


@pytest.fixture
def new_broker(tmp_path):
    with children_of(DataFolder(tmp_path)) as children:
        run((kafka := Kafka(children)).start())
        yield kafka


@pytest.mark.long
async def test_kafka_deletes_no_old_record_before_intake_could_read_it(new_broker):
    servers, topic = new_broker.servers, "old"
    admin = AIOKafkaAdminClient(bootstrap_servers=servers)
    await admin.start()
    await admin.create_topics([NewTopic(topic, 1, 1)])
    await admin.close()
    async with AIOKafkaProducer(bootstrap_servers=servers) as producer:
        await producer.send_and_wait(topic, b"unread", timestamp_ms=1)
    await asyncio.sleep(35)  # Kafka's own default is to begin deleting 30 s after its start.
    async with AIOKafkaConsumer(bootstrap_servers=servers) as consumer:
        assert set((await consumer.beginning_offsets([TopicPartition(topic, 0)])).values()) == {0}
