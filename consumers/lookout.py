"""One survey a second of the ends of all of intake's topics, which their readers share."""

import asyncio
import math
import time

from queue_service.consumers.pacing import Alarm
from queue_service.kafka.connection import KafkaUnavailableError
from queue_service.kafka.topics import Survey, Surveyor


class Lookout:
    """It surveys apart from the readers, so that a broker that hangs holds up only its topics."""

    def __init__(self, surveyor: Surveyor) -> None:
        self.surveyor = surveyor
        self._latest = Survey()
        self._begun_at = -math.inf
        self._hurry = Alarm()
        self._news = asyncio.Condition()

    async def run(self) -> None:
        while True:
            begun_at = time.monotonic()
            try:
                survey = await self.surveyor.committed_ends()
            except KafkaUnavailableError as error:
                survey = Survey(faults=dict.fromkeys(self.surveyor.topics, str(error)))
            async with self._news:
                self._latest, self._begun_at = survey, begun_at
                self._news.notify_all()
            await self._hurry.sleep()

    async def survey(self, since: float = -math.inf) -> Survey:
        """The latest, once one was begun after `since`. Each has a deadline, and so has this."""
        async with self._news:
            while self._begun_at <= since:
                self._hurry.ring()
                await self._news.wait()
            return self._latest
