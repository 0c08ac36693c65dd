import asyncio

import pytest
from aiokafka.partitioner import DefaultPartitioner
from hypothesis import given, settings
from hypothesis import strategies as st

from queue_service.kafka.packing import partition_of
from queue_service.kafka.writer import Record, Writer


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.binary(max_size=50), st.integers(1, 1024))
def test_a_key_goes_where_other_clients_put_it(key, count):
    partitions = list(range(count))
    assert partition_of(key, count) == DefaultPartitioner()(key, partitions, partitions)
