"""Create the service's topics, and look up the first and last offsets of their partitions."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from aiokafka.errors import TopicAlreadyExistsError, TopicAuthorizationFailedError, for_code
from aiokafka.protocol.admin import CreateTopicsRequest
from aiokafka.protocol.offset import OffsetRequest

from queue_service.kafka.connection import DEADLINE_SECONDS, plain_connection
from queue_service.kafka.errors import KafkaRefusedError, KafkaUnavailableError
from queue_service.kafka.metadata import Topic, describe, error_message
from queue_service.protocol.limits import MAX_RECORD_BYTES
from queue_service.protocol.offsets import Partition, Position
from queue_service.settings import KafkaSettings

_LATEST, _EARLIEST = -1, -2
_NOT_A_BROKER = -1
_READ_UNCOMMITTED, _READ_COMMITTED = 0, 1


@dataclass(frozen=True, slots=True)
class TopicOffsets:
    """Offsets by topic, and errors by topic. A topic that is in neither does not exist."""

    found: dict[str, dict[Partition, Position]] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    def of(self, topic: str) -> dict[Partition, Position]:
        if topic in self.errors:
            is_denied = self.errors[topic] == error_message(
                TopicAuthorizationFailedError.errno, topic
            )
            raise (KafkaRefusedError if is_denied else KafkaUnavailableError)(self.errors[topic])
        return self.found.get(topic, {})

    def all(self) -> dict[Partition, Position]:
        topics = (*self.errors, *self.found)
        return {at: position for topic in topics for at, position in self.of(topic).items()}


async def create_topics(settings: KafkaSettings, names: list[str] | None = None) -> None:
    """Create the service's topics, or else those named. One that exists is left as it is."""
    connection = plain_connection(settings)
    try:
        async with connection.use(15) as client:
            wanted = names or settings.topics
            # Asking to create one that exists would need the right to create it.
            existing = {topic.name for topic in (await describe(client, wanted))[0]}
            if not (missing := [name for name in wanted if name not in existing]):
                return
            replicas = settings.replication_factor or min(len(client.cluster.brokers()), 3)
            config = [
                ("max.message.bytes", str(MAX_RECORD_BYTES)),
                ("min.insync.replicas", str(max(replicas - 1, 1))),
            ]
            topics = [(name, settings.partitions, replicas, (), config) for name in missing]
            if (controller := client.cluster.controller) is None:
                raise KafkaUnavailableError("Kafka has no controller")
            request = CreateTopicsRequest(topics, DEADLINE_SECONDS * 1000, validate_only=False)
            for name, code, message in (await client.send(controller.nodeId, request)).topic_errors:
                if code == TopicAuthorizationFailedError.errno:
                    raise KafkaRefusedError(f"Kafka's ACLs don't let this user create {name}")
                if code not in (0, TopicAlreadyExistsError.errno):
                    raise for_code(code)(f"{name}: {message}")
    finally:
        await connection.close()


class OffsetClient:
    """Looks up offsets, on its own connection so that no long fetch delays it."""

    def __init__(self, settings: KafkaSettings, topics: list[str] | None = None) -> None:
        self.topics = topics or settings.intake_topics
        self._connection = plain_connection(settings)

    async def ends(self) -> dict[Partition, Position]:
        """Past the last record of each partition, open transactions included."""
        return (await self._list_offsets(self.topics, _LATEST)).all()

    async def committed_ends(self, *topics: str) -> TopicOffsets:
        """As far as can be read now, which is up to the first open transaction."""
        return await self._list_offsets(list(topics) or self.topics, _LATEST, _READ_COMMITTED)

    async def starts(self, *topics: str) -> TopicOffsets:
        return await self._list_offsets(list(topics) or self.topics, _EARLIEST)

    async def missing(self) -> list[str]:
        """The topics that are known not to exist."""
        async with self._connection.use() as client:
            topics, errors = await describe(client, self.topics)
        known = {topic.name for topic in topics} | errors.keys()
        return [name for name in self.topics if name not in known]

    async def close(self) -> None:
        await self._connection.close()

    async def _list_offsets(
        self, names: list[str], end: int, isolation: int = _READ_UNCOMMITTED
    ) -> TopicOffsets:
        async with self._connection.use() as client:
            topics, errors = await describe(client, names)
        generations = {topic.name: topic.generation for topic in topics}
        found: dict[str, dict[Partition, Position]] = defaultdict(dict)

        async def ask(leader: int, wanted: dict[str, list[int]]) -> None:
            query = [(name, [(index, end) for index in items]) for name, items in wanted.items()]
            try:
                replies = await self._ask(leader, OffsetRequest(_NOT_A_BROKER, isolation, query))
            except KafkaUnavailableError as error:
                errors.update(dict.fromkeys(wanted, str(error)))
                return
            for name, partitions in replies:
                for index, code, _, offset in partitions:
                    found[name][name, index] = Position(generations[name], offset)
                    errors.update({name: error_message(code, name)} if code else {})

        async with asyncio.TaskGroup() as tasks:
            for leader, wanted in _by_leader(topics).items():
                tasks.create_task(ask(leader, wanted))
        return TopicOffsets(
            {name: items for name, items in found.items() if name not in errors}, errors
        )

    async def _ask(self, leader: int, request: OffsetRequest) -> Any:
        if leader == _NOT_A_BROKER:
            raise KafkaUnavailableError("A partition has no leader")
        async with self._connection.use() as client:
            return (await client.send(leader, request)).topics


def _by_leader(topics: list[Topic]) -> dict[int, dict[str, list[int]]]:
    led: dict[int, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for topic in topics:
        for index, leader in topic.leaders.items():
            led[leader][topic.name].append(index)
    return led
