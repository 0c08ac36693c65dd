"""Intake moves records from Kafka into the ledger.

Each topic has a reader of its own, so that a flood on one never stands before another's records.
"""

import asyncio

from queue_service.consumers.lookout import Lookout
from queue_service.consumers.topic_care import commit_for_monitors, keep_topics
from queue_service.consumers.topic_intake import TopicIntake
from queue_service.kafka.topics import Partition, Surveyor
from queue_service.ledger.database import Database
from queue_service.settings import Settings


class Intake:
    def __init__(self, settings: Settings, database: Database, index: int = 0) -> None:
        self._kafka = settings.kafka
        self._ours = [*settings.kafka.topics, *settings.results_topics]
        topics = settings.read_topics
        self._surveyor = Surveyor(settings.kafka, topics)
        self._lookout = Lookout(self._surveyor)
        self._topics = [
            TopicIntake(settings, database, topic, index, self._lookout) for topic in topics
        ]

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._lookout.run())
                tasks.create_task(keep_topics(self._kafka, self._ours))
                tasks.create_task(commit_for_monitors(self._kafka, self._admitted))
                for topic in self._topics:
                    tasks.create_task(topic.run())
        finally:
            await self._surveyor.close()

    def _admitted(self) -> dict[Partition, int]:
        return {at: offset for topic in self._topics for at, offset in topic.admitted.items()}
