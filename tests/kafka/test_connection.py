import asyncio
from contextlib import suppress

import pytest

from queue_service.kafka.connection import deadline, plain_connection
from queue_service.kafka.errors import KafkaUnavailableError
from queue_service.kafka.metadata import describe
from queue_service.settings import KafkaSettings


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


async def test_our_own_cancellation_is_not_lost_when_the_client_swallows_it():
    async def call():
        async with deadline():
            with suppress(asyncio.CancelledError):
                await asyncio.Event().wait()

    task = asyncio.create_task(call())
    await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_a_failed_client_is_replaced_and_its_other_calls_go_on(kafka_servers):
    connection = plain_connection(KafkaSettings(bootstrap_servers=kafka_servers))
    async with connection.use() as first:
        with pytest.raises(KafkaUnavailableError):
            async with connection.use(0.01):
                await asyncio.Event().wait()
        assert await describe(first, ["absent"]) == ([], {})
    async with connection.use() as second:
        assert second is not first
    await connection.close()
    assert not await first.ready(first.get_random_node())
