import asyncio

import pytest

from queue_service.kafka.connection import KafkaUnavailableError, deadline


async def test_a_call_that_never_returns_is_an_outage():
    with pytest.raises(KafkaUnavailableError, match="did not answer"):
        async with deadline(0.01):
            await asyncio.Event().wait()


async def test_a_cancellation_that_leaks_from_the_client_is_an_outage():
    inner = asyncio.create_task(asyncio.Event().wait())
    inner.cancel()
    with pytest.raises(KafkaUnavailableError):
        async with deadline():
            await inner


async def test_our_own_cancellation_passes_through():
    async def call():
        async with deadline():
            asyncio.current_task().cancel()
            await asyncio.Event().wait()

    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(call())
