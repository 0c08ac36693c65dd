"""Version 10 of Kafka's Metadata call, the first that gives a topic's id. aiokafka stops at 5.

The id tells a topic from an earlier one of the same name.
"""

from dataclasses import dataclass
from typing import Any

from aiokafka.client import AIOKafkaClient
from aiokafka.errors import TopicAuthorizationFailedError, UnknownTopicOrPartitionError, for_code
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.types import (
    Boolean,
    CompactArray,
    CompactString,
    Int16,
    Int32,
    Int64,
    Schema,
)

_TEXT = CompactString("utf-8")
_NODES = CompactArray(Int32)
_ID = (("id_high", Int64), ("id_low", Int64))


def _struct(*fields: tuple[str, Any]) -> Schema:
    return Schema(*fields, tagged_fields=())


_BROKER = _struct(("node", Int32), ("host", _TEXT), ("port", Int32), ("rack", _TEXT))
_PARTITION = _struct(
    ("error", Int16),
    ("index", Int32),
    ("leader", Int32),
    ("leader_epoch", Int32),
    ("replicas", _NODES),
    ("in_sync", _NODES),
    ("offline", _NODES),
)
_TOPIC = _struct(
    ("error", Int16),
    ("name", _TEXT),
    *_ID,
    ("internal", Boolean),
    ("partitions", CompactArray(_PARTITION)),
    ("operations", Int32),
)


class _Reply(Response):  # type: ignore[misc]
    API_KEY = 3
    API_VERSION = 10
    SCHEMA = _struct(
        ("throttle_ms", Int32),
        ("brokers", CompactArray(_BROKER)),
        ("cluster_id", _TEXT),
        ("controller", Int32),
        ("topics", CompactArray(_TOPIC)),
        ("operations", Int32),
    )


class _Query(RequestStruct):  # type: ignore[misc]
    API_KEY = 3
    API_VERSION = 10
    RESPONSE_TYPE = _Reply
    SCHEMA = _struct(
        ("topics", CompactArray(_struct(*_ID, ("name", _TEXT)))),
        ("create_topics", Boolean),
        ("with_cluster_operations", Boolean),
        ("with_topic_operations", Boolean),
    )


class _Call(Request[_Query]):  # type: ignore[misc]
    API_KEY = 3

    def __init__(self, topics: list[str], with_operations: bool) -> None:
        self._topics = topics
        self._with_operations = with_operations

    def build(self, request_struct_class: type[_Query]) -> _Query:
        topics = [(0, 0, name) for name in self._topics]
        return request_struct_class(topics, False, False, self._with_operations)


@dataclass(frozen=True, slots=True)
class Topic:
    """What the brokers know of a topic. `generation` is its id."""

    name: str
    generation: str
    leaders: dict[int, int]
    copies: int
    in_sync: int
    """Replicas in sync. This and `copies` are those of the partition that has the fewest."""
    operations: int
    """A bit for each operation that the ACLs allow this user, if that was asked for."""


async def describe(
    client: AIOKafkaClient, names: list[str], *, with_operations: bool = False
) -> tuple[list[Topic], dict[str, str]]:
    """Return the topics that exist, and an error for each that can't be described."""
    reply = await client.send(client.get_random_node(), _Call(names, with_operations))
    topics, errors = [], {}
    for error, name, high, low, _, partitions, operations in reply.topics:
        if not error:
            generation = f"{high % 2**64:016x}{low % 2**64:016x}"
            leaders = {index: leader for _, index, leader, *_ in partitions}
            copies = min((len(nodes) for *_, nodes, _, _ in partitions), default=0)
            in_sync = min((len(nodes) for *_, nodes, _ in partitions), default=0)
            topics.append(Topic(name, generation, leaders, copies, in_sync, operations))
        elif error != UnknownTopicOrPartitionError.errno:
            errors[name] = error_message(error, name)
    return topics, errors


def error_message(code: int, topic: str) -> str:
    why = ": its ACLs deny it to this user" if code == TopicAuthorizationFailedError.errno else ""
    return f"Kafka answers {for_code(code).message} for the topic {topic}{why}"
