"""Storage errors, and retries through a short outage so that a long transfer is not wasted."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from queue_service.base.backoff import backoff
from queue_service.ledger.db.database import LedgerUnavailableError

RETRY_SECONDS = 60

T = TypeVar("T")


class StorageUnavailableError(LedgerUnavailableError):
    """The object store did not answer, or refused."""


class OtherStoreError(StorageUnavailableError):
    """A file is in a kind of object store that this process's settings don't name."""


async def retry_transfer(step: Callable[[], Awaitable[T]]) -> T:
    """Retry the idempotent `step` until it succeeds or `RETRY_SECONDS` have passed."""
    give_up_at = time.monotonic() + RETRY_SECONDS
    failures = 0
    while True:
        try:
            return await step()
        except LedgerUnavailableError:
            if time.monotonic() >= give_up_at:
                raise
        failures += 1
        await asyncio.sleep(backoff(failures, first=0.1, cap=2))
