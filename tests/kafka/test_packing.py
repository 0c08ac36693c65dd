import asyncio
from collections import defaultdict

import pytest
from aiokafka.partitioner import DefaultPartitioner
from hypothesis import given, settings
from hypothesis import strategies as st

from queue_service.kafka.packing import partition_of
from queue_service.kafka.records import Record
from queue_service.kafka.writer import Writer
from queue_service.settings import parse_settings
from tests.support import outside_client


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.binary(max_size=50), st.integers(1, 1024))
def test_a_key_goes_where_other_clients_put_it(key, count):
    partitions = list(range(count))
    assert partition_of(key, count) == DefaultPartitioner()(key, partitions, partitions)


@pytest.fixture
def kafka(new_document):
    return parse_settings(new_document()).kafka


@pytest.fixture
async def writer(kafka):
    opened = Writer(kafka)
    yield opened
    await opened.close()


def numbered(topic, count, padding=0):
    return [
        Record(topic, b"key%d" % (n % 7), b"%d " % n + b"x" * padding, [("n", b"%d" % n)])
        for n in range(count)
    ]


def by_partition(records):
    found = defaultdict(list)
    for record in records:
        found[record.partition()].append((record.key(), record.value(), record.headers()))
    return found


async def test_packed_records_land_where_and_as_single_ones_do(kafka, writer):
    """These fill several batches in each partition."""
    packed, single = kafka.requests_topic, kafka.results_topic
    assert await writer.write(numbered(packed, 300, padding=20_000)) == []
    for record in numbered(single, 300, padding=20_000):
        await writer.write([record])
    found = by_partition(outside_client.consume(kafka, packed, 300))
    assert len(found) == kafka.partitions
    assert found == by_partition(outside_client.consume(kafka, single, 300))


async def test_no_record_of_a_refused_batch_is_taken_for_written(kafka, writer):
    topic = kafka.requests_topic
    outside_client.set_topic_config(kafka, topic, "max.message.bytes", 50_000)
    records = numbered(topic, 100)
    records[40].value += b"x" * 60_000
    refused = await writer.write(records)
    kept = [record.value for place, record in enumerate(records) if place not in refused]
    assert 40 in refused
    assert kept
    assert sorted(r.value() for r in outside_client.consume(kafka, topic, len(kept))) == sorted(
        kept
    )


async def test_a_topic_that_refuses_packed_batches_still_gets_every_record(kafka, writer):
    topic = kafka.requests_topic
    outside_client.set_topic_config(kafka, topic, "max.message.bytes", 150_000)
    bulk, singles = numbered(topic, 100, padding=10_000), numbered(topic, 7)
    await writer.write(singles)  # So that no write below has to wait for a connection.
    writes = [writer.write(bulk), *(writer.write([record]) for record in singles)]
    assert not any(await asyncio.gather(*writes))
    values = sorted(record.value for record in (*singles, *bulk, *singles))
    assert sorted(r.value() for r in outside_client.consume(kafka, topic, len(values))) == values


async def test_huge_headers_among_many_records_are_refused_alone(kafka, writer):
    records = numbered(kafka.requests_topic, 100)
    for record in records[:7]:
        record.headers = [("huge", bytes(60 << 20))]
    assert await writer.write(records) == list(range(7))


async def test_a_packed_write_gets_its_turn_among_endless_single_ones(kafka, writer):
    topic = kafka.requests_topic

    async def chatter(record):
        while True:
            await writer.write([record])

    chatters = [asyncio.create_task(chatter(record)) for record in numbered(topic, 50)]
    try:
        for _ in range(5):
            assert await writer.write(numbered(topic, 200)) == []
    finally:
        for task in chatters:
            task.cancel()
        await asyncio.wait(chatters)
