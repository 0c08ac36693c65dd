"""Intake's chores on Kafka. They run apart from reading, so that no fault here can hold it up."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress

import structlog

from queue_service.consumers.pacing import POLL_SECONDS, keep_trying
from queue_service.kafka.connection import KafkaUnavailableError
from queue_service.kafka.reader import Committer
from queue_service.kafka.topics import Partition, Surveyor, create_topics
from queue_service.settings import KafkaSettings

log = structlog.get_logger()


async def keep_topics(settings: KafkaSettings, topics: list[str]) -> None:
    """Make a topic again when it is deleted, or else keep saying which one is missing."""
    surveyor = Surveyor(settings, topics)
    announced: list[str] = []

    async def check() -> None:
        if missing := await surveyor.missing():
            if not settings.create_topics:
                raise KafkaUnavailableError(f"Kafka lacks {', '.join(missing)}: create them")
            if missing != announced:
                log.warning("creating missing topics", topics=missing)
                announced[:] = missing
            await create_topics(settings, missing)
        announced.clear()

    try:
        while True:
            await keep_trying("topics", check)
            await asyncio.sleep(POLL_SECONDS)
    finally:
        await surveyor.close()


async def commit_for_monitors(
    settings: KafkaSettings, offsets: Callable[[], Mapping[Partition, int]]
) -> None:
    committer = Committer(settings)
    try:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            with suppress(KafkaUnavailableError):
                await committer.commit(offsets())
    finally:
        await committer.close()
