"""Each fault of aiokafka that we work around. Those with a frozen broker are in test_outages.py."""

import asyncio
import sys

import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.client import AIOKafkaClient
from aiokafka.errors import KafkaConnectionError
from aiokafka.protocol.metadata import MetadataRequest, MetadataRequest_v4
from aiokafka.record.default_records import _DefaultRecordBatchBuilderPy
from confluent_kafka import Producer

from queue_service.kafka.errors import KafkaUnavailableError
from queue_service.kafka.reader import open_reader
from queue_service.kafka.record_batches import Unreadable
from queue_service.kafka.records import Record
from queue_service.kafka.writer import Writer
from queue_service.protocol.limits import MAX_EXPANDED_BATCH_BYTES
from queue_service.settings import KafkaSettings, parse_settings
from tests.support.outside_client import open_clients, options, produce
from tests.support.service import closed_port


@pytest.fixture
def kafka(new_document):
    return parse_settings(new_document()).kafka


async def read_with_aiokafka(kafka):
    async with AIOKafkaConsumer(bootstrap_servers=kafka.servers) as consumer:
        consumer.assign([TopicPartition(kafka.requests_topic, 0)])
        consumer.seek(TopicPartition(kafka.requests_topic, 0), 0)
        return await consumer.getone()


async def read_with_ours(kafka, offset=0):
    async with open_reader(kafka, {(kafka.requests_topic, 0): offset}) as reader:
        while not (records := await reader.read(1)):
            pass
        return records[0]


async def test_aiokafka_hides_why_a_connection_failed():
    with closed_port() as port:
        client = AIOKafkaClient(bootstrap_servers=f"127.0.0.1:{port}")
        with pytest.raises(KafkaConnectionError) as caught:
            await client.bootstrap()
        assert "refused" not in str(caught.value)
        assert caught.value.__cause__ is None
        writer = Writer(KafkaSettings(bootstrap_servers=f"127.0.0.1:{port}"))
        with pytest.raises(KafkaUnavailableError, match="Connection refused"):
            await writer.write([Record("topic", None, b"Hi")])
        await writer.close()


def test_aiokafka_lets_brokers_create_the_topics_that_it_asks_about():
    """test_foreign_topics.py shows that our reader doesn't."""
    assert MetadataRequest(["deleted"]).build(MetadataRequest_v4).allow_auto_topic_creation


async def test_aiokafka_stops_at_a_header_name_that_is_not_utf8(kafka):
    class Name(str):
        def encode(self, *_):
            return b"\xff"

    async with AIOKafkaProducer(bootstrap_servers=kafka.servers) as producer:
        batch = producer.create_batch()
        batch._builder = _DefaultRecordBatchBuilderPy(2, 0, False, -1, -1, 0, 1000)
        batch.append(timestamp=None, key=None, value=b"Hi", headers=[(Name(), b"")])
        await (await producer.send_batch(batch, kafka.requests_topic, partition=0))
    with pytest.raises(UnicodeDecodeError):
        await read_with_aiokafka(kafka)
    assert (await read_with_ours(kafka)).headers == (("\ufffd", b""),)


async def test_aiokafka_decompresses_without_a_limit(kafka):
    size = MAX_EXPANDED_BATCH_BYTES + 1
    config = {"compression.type": "zstd", "message.max.bytes": 2 * size}
    await asyncio.to_thread(produce, kafka, kafka.requests_topic, [bytes(size)], config=config)
    assert len((await read_with_aiokafka(kafka)).value) == size
    assert isinstance((await read_with_ours(kafka)).value, Unreadable)


async def test_a_read_that_starts_inside_an_oversized_batch_loses_no_later_record(kafka):
    config = {"compression.type": "zstd", "linger.ms": 60_000}
    config |= dict.fromkeys(("batch.size", "message.max.bytes"), 100 << 20)
    producer = open_clients.enter_context(Producer(options(kafka) | config))
    producer.list_topics(kafka.requests_topic, 30)
    for _ in range(2):
        producer.produce(kafka.requests_topic, bytes(MAX_EXPANDED_BATCH_BYTES // 2), partition=0)
    assert producer.flush(30) == 0
    produce(kafka, kafka.requests_topic, [b"next"])
    assert (await read_with_ours(kafka, offset=1)).value == b"next"


async def test_our_clients_leave_aiokafka_as_it_was_for_the_rest_of_the_process(kafka):
    writer = Writer(kafka)
    await writer.write([Record(kafka.requests_topic, None, b"Hi")])
    await writer.close()
    produce(kafka, kafka.requests_topic, [b"Hi"])
    await read_with_ours(kafka)
    modules = [module for name, module in sys.modules.items() if name.startswith("aiokafka")]
    members = [member for module in modules for member in vars(module).values()]
    members += [each for kind in members if isinstance(kind, type) for each in vars(kind).values()]
    assert not [m for m in members if str(getattr(m, "__module__", "")).startswith("queue_service")]
