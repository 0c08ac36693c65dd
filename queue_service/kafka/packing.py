"""Pack many records into whole batches, which saves the producer a future for each record."""

import random
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from aiokafka import AIOKafkaProducer

from queue_service.kafka.records import Record

_MASK = 0xFFFFFFFF
_SEED = 0x9747B28C
_MIXER = 0x5BD1E995


class PackedBatch(NamedTuple):
    """Records for one partition, and their indexes among all that were packed."""

    partition: int
    builder: Any
    indexes: list[int]


def pack(
    producer: AIOKafkaProducer, records: Sequence[Record], partitions: int
) -> Iterator[PackedBatch]:
    """Yield batches as they fill up. The records must have keys. Each partition keeps order."""
    filling: dict[int, PackedBatch] = {}
    for index, record in enumerate(records):
        partition = partition_of(record.key or b"", partitions)
        batch = filling.get(partition)
        if batch is None or not _append(batch, record):
            if batch is not None:
                yield batch
            # A batch takes its first record whatever its size.
            batch = filling[partition] = PackedBatch(partition, producer.create_batch(), [])
            _append(batch, record)
        batch.indexes.append(index)
    yield from filling.values()


def partitioner(key: bytes | None, partitions: list[int], available: list[int]) -> int:
    """For the producer, so that a key goes to one partition whether or not it was packed."""
    if key is None:
        return random.choice(available or partitions)
    return partition_of(key, len(partitions))


def partition_of(key: bytes, partitions: int) -> int:
    """Kafka's usual MurmurHash2, a word at a time. aiokafka's goes byte by byte, and is slow."""
    words, rest = divmod(len(key), 4)
    state = _SEED ^ len(key)
    for word in struct.unpack_from(f"<{words}I", key):
        word = word * _MIXER & _MASK
        state = (state * _MIXER ^ (word ^ word >> 24) * _MIXER) & _MASK
    if rest:
        state = (state ^ int.from_bytes(key[-rest:], "little")) * _MIXER & _MASK
    state = (state ^ state >> 13) * _MIXER & _MASK
    return int((state ^ state >> 15) & _MASK >> 1) % partitions


def _append(batch: PackedBatch, r: Record) -> bool:
    added = batch.builder.append(timestamp=None, key=r.key, value=r.value, headers=r.headers)
    return added is not None
