"""The consumers' shared loops: wait for work, retry through outages, and repeat a step."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn, TypeVar

import structlog

from queue_service.base.backoff import backoff
from queue_service.base.event_loop import wait_for
from queue_service.kafka.errors import KafkaUnavailableError
from queue_service.ledger.db.database import LedgerUnavailableError

T = TypeVar("T")

POLL_SECONDS = 1.0
"""The longest that work waits when its wake-up is lost."""

_WARNING_SECONDS = 30

log = structlog.get_logger()


class Wakeup:
    """Wakes one sleeping task. If the task is awake, its next sleep returns at once."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def wake(self, _payload: object = None) -> None:
        self._event.set()

    async def sleep(self, seconds: float = POLL_SECONDS) -> None:
        await wait_for(self._event, seconds)
        self._event.clear()

    async def wait(self) -> None:
        """Sleep with no time limit, for a task that has another to poll for it."""
        await self._event.wait()
        self._event.clear()


async def retry(job: str, step: Callable[[], Awaitable[T]]) -> T:
    """Run the idempotent `step`, and retry for as long as Postgres or Kafka is unavailable."""
    failures, warned_at = 0, -math.inf
    while True:
        try:
            return await step()
        except (KafkaUnavailableError, LedgerUnavailableError) as error:
            failures += 1
            if time.monotonic() - warned_at > _WARNING_SECONDS:
                warned_at = time.monotonic()
                log.warning("waiting out an outage", job=job, cause=str(error))
        await asyncio.sleep(backoff(failures, first=0.1, cap=1))


async def repeat(
    job: str, step: Callable[[], Awaitable[object]], seconds: float, wakeup: Wakeup | None = None
) -> NoReturn:
    """Run `step` forever, as `retry` does, with a pause after each run that `wakeup` can end."""
    sleep = wakeup.sleep if wakeup else asyncio.sleep
    while True:
        await retry(job, step)
        await sleep(seconds)
