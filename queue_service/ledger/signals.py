"""Wake-ups through LISTEN and NOTIFY. They can be lost, so every listener also polls."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from queue_service.ledger.database import Database, LedgerUnavailableError, deadline

READY = "qs_ready"
"""A model has work to claim. The payload is its name, then a space and the flow if that is known.

Or a replica's id, in which case a request was taken from that replica, and it should square up.
"""

ENDED = "qs_ended"
"""Deliveries are due. The payload is the ids of any requests that ended, in hex, with commas."""

_PROBE_SECONDS = 2


def announce(model: str, flow: str) -> str:
    """SQL that tells the model's replicas of work in a flow."""
    return f"pg_notify('{READY}', {model} || ' ' || {flow})"


async def listen(database: Database, channel: str, on_signal: Callable[[str], None]) -> NoReturn:
    while True:
        with suppress(LedgerUnavailableError):
            async with database.session() as connection:
                async with deadline():
                    await connection.add_listener(channel, lambda *call: on_signal(str(call[-1])))
                while True:
                    await asyncio.sleep(_PROBE_SECONDS)
                    async with deadline():
                        await connection.execute("SELECT 1")
        await asyncio.sleep(1)
