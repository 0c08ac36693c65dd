"""Wait a limited time for a model's thread, which can't be interrupted."""

import asyncio
from collections.abc import Callable

from queue_service.engines.protocol import EngineStuckError

STOP_SECONDS = 10.0
_POLL_SECONDS = 0.02


async def wait_for_end(is_running: Callable[[], bool]) -> None:
    for _ in range(int(STOP_SECONDS / _POLL_SECONDS)):
        if not is_running():
            return
        await asyncio.sleep(_POLL_SECONDS)
    raise EngineStuckError(f"The model's thread did not stop within {STOP_SECONDS:g} s.")
