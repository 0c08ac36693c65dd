"""Many records as whole batches, which spares the producer a future and a result for each."""

import random
import struct
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from aiokafka.producer.message_accumulator import BatchBuilder

if TYPE_CHECKING:
    from queue_service.kafka.writer import Record

_BATCH_BYTES = 900 << 10
"""A partition has one batch under way at a time. Kafka's default limit is 1 MiB."""
_UNCOMPRESSED = 0

_MASK = 0xFFFFFFFF
_SEED = 0x9747B28C
_MIXER = 0x5BD1E995


class Batch(NamedTuple):
    partition: int
    builder: Any
    places: list[int]
    """Those of its records, among all that were packed."""


def pack(records: Sequence["Record"], partitions: int) -> Iterator[Batch]:
    """The batches as they fill up. The records have keys, and each partition keeps their order."""
    filling: dict[int, Batch] = {}
    for place, record in enumerate(records):
        partition = partition_of(record.key or b"", partitions)
        batch = filling.get(partition)
        if batch is None or not _append(batch, record):
            if batch is not None:
                yield batch
            # A batch takes its first record whatever its size.
            builder = BatchBuilder(_BATCH_BYTES, _UNCOMPRESSED)
            batch = filling[partition] = Batch(partition, builder, [])
            _append(batch, record)
        batch.places.append(place)
    yield from filling.values()


def partitioner(key: bytes | None, partitions: list[int], available: list[int]) -> int:
    """For the producer, so that a key goes to one partition whether or not it was packed."""
    if key is None:
        return random.choice(available or partitions)
    return partition_of(key, len(partitions))


def partition_of(key: bytes, partitions: int) -> int:
    """As every Kafka client has it, by MurmurHash2. aiokafka's own goes a byte at a time."""
    words, rest = divmod(len(key), 4)
    state = _SEED ^ len(key)
    for word in struct.unpack_from(f"<{words}I", key):
        word = word * _MIXER & _MASK
        state = (state * _MIXER ^ (word ^ word >> 24) * _MIXER) & _MASK
    if rest:
        state = (state ^ int.from_bytes(key[-rest:], "little")) * _MIXER & _MASK
    state = (state ^ state >> 13) * _MIXER & _MASK
    return int((state ^ state >> 15) & _MASK >> 1) % partitions


def _append(batch: Batch, r: "Record") -> bool:
    added = batch.builder.append(timestamp=None, key=r.key, value=r.value, headers=r.headers)
    return added is not None
