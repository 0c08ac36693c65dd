"""Limit concurrent uploads and downloads, because each holds a part in memory."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from queue_service.protocol.envelope import RefusedError

MAX_TRANSFERS = 64
MAX_TENANT_TRANSFERS = 16
CROWDED, MODEST_TRANSFERS = 48, 2
"""Once `CROWDED` are running, the other slots are for tenants below `MODEST_TRANSFERS`."""
WAIT_SECONDS = 30


class Transfers:
    """Hands out transfer slots, with a limit per tenant and in total."""

    def __init__(self) -> None:
        self._running: Counter[str] = Counter()
        self._one_ended = asyncio.Event()

    @asynccontextmanager
    async def place(self, tenant: str) -> AsyncIterator[None]:
        await self._wait_for_room(tenant)
        self._running[tenant] += 1
        try:
            yield
        finally:
            self._running -= Counter([tenant])
            self._one_ended.set()
            self._one_ended.clear()

    def _share(self) -> int:
        if (total := self._running.total()) < CROWDED:
            return MAX_TENANT_TRANSFERS
        return MODEST_TRANSFERS if total < MAX_TRANSFERS else 0

    async def _wait_for_room(self, tenant: str) -> None:
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                while self._running[tenant] >= self._share():
                    await self._one_ended.wait()
        except TimeoutError:
            message = (
                f"Too many files are being sent or fetched: the limit is {MAX_TENANT_TRANSFERS} "
                f"at once for a tenant, and {MAX_TRANSFERS} in all. Try again."
            )
            raise RefusedError("too_many_streams", message, http_status=429) from None
