"""The loop of `workers`, which a signal ends by cancelling it."""

import asyncio
import time

import pytest

from queue_service.consumers.workers import _Workers
from queue_service.settings import parse_settings
from queue_service.settings.live import LiveSettings


async def test_a_signal_just_as_a_round_ends_is_not_lost():
    workers = _Workers(LiveSettings(parse_settings({})))
    leading = asyncio.create_task(workers._on_ray(lambda: time.sleep(0.05)))
    await asyncio.sleep(0)
    time.sleep(0.2)
    await asyncio.sleep(0)
    assert leading.cancel()
    with pytest.raises(asyncio.CancelledError):
        await leading
