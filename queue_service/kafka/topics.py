"""Create the service's topics, and see how far each partition reaches."""

from collections import defaultdict
from dataclasses import dataclass

from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.client import AIOKafkaClient
from aiokafka.errors import TopicAlreadyExistsError, for_code
from aiokafka.protocol.offset import OffsetRequest

from queue_service.kafka.connection import Connection, client_options, plain_connection
from queue_service.kafka.metadata import Topic, describe
from queue_service.limits import MAX_RECORD_BYTES
from queue_service.settings import KafkaSettings

_LATEST, _EARLIEST = -1, -2
_NOT_A_BROKER = -1
_READ_UNCOMMITTED = 0

Partition = tuple[str, int]


@dataclass(frozen=True, slots=True)
class Position:
    """A place in a partition. It means nothing in another generation of the topic."""

    generation: str
    offset: int


async def create_topics(settings: KafkaSettings) -> None:
    """Create the topics that are missing, and leave the others as they are."""

    def create() -> tuple[AIOKafkaAdminClient, AIOKafkaClient]:
        admin = AIOKafkaAdminClient(**client_options(settings))
        return admin, admin._client

    connection = Connection(create, AIOKafkaAdminClient.start, AIOKafkaAdminClient.close)
    try:
        async with connection.use(15) as admin:
            brokers = len((await admin.describe_cluster())["brokers"])
            copies = settings.replication_factor or min(brokers, 3)
            config = {
                "max.message.bytes": str(MAX_RECORD_BYTES),
                "min.insync.replicas": str(max(copies - 1, 1)),
            }
            reply = await admin.create_topics(
                [
                    NewTopic(name, settings.partitions, copies, topic_configs=config)
                    for name in settings.topics
                ]
            )
            for name, code, message in reply.topic_errors:
                if code not in (0, TopicAlreadyExistsError.errno):
                    raise for_code(code)(f"{name}: {message}")
    finally:
        await connection.close()


class Surveyor:
    """Asks for the ends of partitions, on a connection that no long fetch holds up."""

    def __init__(self, settings: KafkaSettings, topics: list[str] | None = None) -> None:
        self._settings = settings
        self._topics = topics or settings.intake_topics
        self._connection = plain_connection(settings)

    async def ends(self) -> dict[Partition, Position]:
        """Past the last record of each partition, open transactions included."""
        return await self._survey(_LATEST)

    async def starts(self) -> dict[Partition, Position]:
        return await self._survey(_EARLIEST)

    async def missing(self) -> list[str]:
        """Those of the service's topics that don't exist."""
        async with self._connection.use() as client:
            found = {topic.name for topic in await describe(client, self._settings.topics)}
        return [name for name in self._settings.topics if name not in found]

    async def close(self) -> None:
        await self._connection.close()

    async def _survey(self, end: int) -> dict[Partition, Position]:
        async with self._connection.use() as client:
            topics = await describe(client, self._topics)
            generations = {topic.name: topic.generation for topic in topics}
            found: dict[Partition, Position] = {}
            for leader, wanted in _by_leader(topics).items():
                query = [(name, [(index, end) for index in its]) for name, its in wanted.items()]
                request = OffsetRequest(_NOT_A_BROKER, _READ_UNCOMMITTED, query)
                for name, partitions in (await client.send(leader, request)).topics:
                    for index, code, _, offset in partitions:
                        if code:
                            raise for_code(code)(name)
                        found[name, index] = Position(generations[name], offset)
            return found


def _by_leader(topics: list[Topic]) -> dict[int, dict[str, list[int]]]:
    led: dict[int, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for topic in topics:
        for index, leader in topic.leaders.items():
            led[leader][topic.name].append(index)
    return led
