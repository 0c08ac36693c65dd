"""Ride out a short outage, where to give up would waste a long transfer."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from queue_service.backoff import backoff
from queue_service.ledger.database import LedgerUnavailableError

PATIENCE_SECONDS = 60

T = TypeVar("T")


class StorageUnavailableError(LedgerUnavailableError):
    """The object store did not answer, or refused."""


async def ride_out(step: Callable[[], Awaitable[T]]) -> T:
    """Repeat `step`, which must be safe to repeat, until it works or the patience ends."""
    give_up_at = time.monotonic() + PATIENCE_SECONDS
    for failures in itertools.count(1):
        try:
            return await step()
        except LedgerUnavailableError:
            if time.monotonic() >= give_up_at:
                raise
        await asyncio.sleep(backoff(failures, first=0.1, cap=2))
    raise AssertionError("unreachable")
