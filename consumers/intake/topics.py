"""Intake's background tasks on Kafka. They run apart from reading, so they can't block it."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

import structlog

from queue_service.consumers.intake.pace import Pace
from queue_service.consumers.periodic import POLL_SECONDS, Wakeup, repeat
from queue_service.kafka.errors import KafkaUnavailableError
from queue_service.kafka.reader import Committer
from queue_service.kafka.topics import OffsetClient, TopicOffsets, create_topics
from queue_service.protocol.offsets import Partition
from queue_service.settings import KafkaSettings

_RECOMMIT_SECONDS = 60
"""Kafka drops a group's offsets after some days without a commit, or when a topic is deleted."""

log = structlog.get_logger()


class OffsetMonitor:
    """Polls the end offsets of all topics, so that a hung broker delays only its own topics."""

    def __init__(self, offset_client: OffsetClient) -> None:
        self.offset_client = offset_client
        self._latest = TopicOffsets()
        self._begun_at = -math.inf
        self._wakeup = Wakeup()
        self.pace = Pace()
        self._updated = asyncio.Condition()

    async def run(self) -> None:
        while True:
            begun_at = time.monotonic()
            try:
                ends = await self.offset_client.committed_ends()
            except KafkaUnavailableError as error:
                ends = TopicOffsets(errors=dict.fromkeys(self.offset_client.topics, str(error)))
            if ends != self._latest or ends.errors:
                self.pace.mark_active()
            async with self._updated:
                self._latest, self._begun_at = ends, begun_at
                self._updated.notify_all()
            await self._wakeup.sleep()
            while not self.pace.is_due():
                await self._wakeup.sleep()

    async def latest(self, since: float = -math.inf) -> TopicOffsets:
        """Return the latest offsets whose poll began after `since`. Every poll has a deadline."""
        async with self._updated:
            while self._begun_at <= since:
                self.pace.mark_active()
                self._wakeup.wake()
                await self._updated.wait()
            return self._latest


async def keep_topics(settings: KafkaSettings, topics: list[str]) -> None:
    """Recreate deleted topics, or keep logging that they are missing if creation is off."""
    offset_client = OffsetClient(settings, topics)
    announced: list[str] = []
    pace = Pace()

    async def check() -> None:
        if not pace.is_due():
            return
        if missing := await offset_client.missing():
            pace.mark_active()
            if not settings.create_topics:
                raise KafkaUnavailableError(f"Kafka lacks {', '.join(missing)}: create them")
            if missing != announced:
                log.warning("creating missing topics", topics=missing)
                announced[:] = missing
            await create_topics(settings, missing)
        announced.clear()

    try:
        await repeat("topics", check, POLL_SECONDS)
    finally:
        await offset_client.close()


async def commit_for_monitors(
    settings: KafkaSettings, offsets: Callable[[], Mapping[Partition, int]]
) -> None:
    """Commit offsets to Kafka so that lag monitors work. Intake resumes from the ledger's."""
    committer = Committer(settings)
    committed: Mapping[Partition, int] = {}
    again_at = 0.0
    try:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if (admitted := offsets()) != committed or time.monotonic() > again_at:
                with suppress(KafkaUnavailableError):
                    await committer.commit(admitted)
                    committed, again_at = admitted, time.monotonic() + _RECOMMIT_SECONDS
    finally:
        await committer.close()
