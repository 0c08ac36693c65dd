"""Kafka and Postgres, as the tests and `dev` get them."""

import os
import uuid
from urllib.parse import urlsplit

import asyncpg
import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic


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
