"""The consumers' shared loops: wait for work, retry through outages, and repeat a step."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import structlog

from queue_service.base.backoff import backoff
from queue_service.base.event_loop import wait_for
from queue_service.kafka.connection import KafkaUnavailableError
from queue_service.ledger.db.database import LedgerUnavailableError

T = TypeVar("T")

POLL_SECONDS = 1.0
"""The longest that work waits when its wake-up is lost."""

_COMPLAINT_SECONDS = 30

log = structlog.get_logger()


class Alarm:
    """Wakes one sleeping task. If the task is awake, its next sleep returns at once."""

    def __init__(self) -> None:
        self._rung = asyncio.Event()

    def ring(self, _signal: object = None) -> None:
        self._rung.set()

    async def sleep(self, seconds: float = POLL_SECONDS) -> None:
        await wait_for(self._rung, seconds)
        self._rung.clear()


async def keep_trying(job: str, step: Callable[[], Awaitable[T]]) -> T:
    """Run the idempotent `step`, and retry for as long as Postgres or Kafka is unavailable."""
    failures, complained_at = 0, -math.inf
    while True:
        try:
            return await step()
        except (KafkaUnavailableError, LedgerUnavailableError) as error:
            failures += 1
            if time.monotonic() - complained_at > _COMPLAINT_SECONDS:
                complained_at = time.monotonic()
                log.warning("waiting out an outage", job=job, cause=str(error))
        await asyncio.sleep(backoff(failures, first=0.1, cap=1))
