"""Deadlines for calls to Kafka, and clients that are made anew when they fail."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, Generic, TypeVar

from aiokafka.client import AIOKafkaClient
from aiokafka.errors import KafkaError

from queue_service.settings import KafkaSettings

DEADLINE_SECONDS = 5
_CLOSE_SECONDS = 3 * DEADLINE_SECONDS

ClientT = TypeVar("ClientT")


class KafkaUnavailableError(Exception):
    """Kafka did not answer in time. A write may or may not have happened."""


def client_options(settings: KafkaSettings) -> dict[str, Any]:
    return {
        "bootstrap_servers": settings.servers,
        "client_id": "queue-service",
        "request_timeout_ms": DEADLINE_SECONDS * 1000,
    }


@asynccontextmanager
async def deadline(seconds: float = DEADLINE_SECONDS) -> AsyncIterator[None]:
    """aiokafka retries many calls for ever, so each one is made under this."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise KafkaUnavailableError(f"Kafka did not answer within {seconds} s") from None
    except (KafkaError, OSError) as error:
        raise KafkaUnavailableError(f"Kafka is unavailable: {error}") from error
    except asyncio.CancelledError:
        # aiokafka lets the cancellation of its own tasks escape, which would end ours in silence.
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise KafkaUnavailableError("Kafka's client gave up on a call") from None


class Connection(Generic[ClientT]):
    """One aiokafka client, started on first use, and replaced after a call on it has failed."""

    def __init__(
        self,
        create: Callable[[], ClientT],
        start: Callable[[ClientT], Awaitable[None]],
        stop: Callable[[ClientT], Awaitable[None]],
    ) -> None:
        self._create, self._start, self._stop = create, start, stop
        self._client: ClientT | None = None
        self._starting = asyncio.Lock()
        self._closing: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def use(self, seconds: float = DEADLINE_SECONDS) -> AsyncIterator[ClientT]:
        client = None
        try:
            async with deadline(seconds):
                client = self._client or await self._connect()
                yield client
        except KafkaUnavailableError:
            if client is self._client:
                self._drop()
            raise

    async def close(self) -> None:
        self._drop()
        if self._closing:
            await asyncio.wait(self._closing, timeout=2)
        for task in self._closing:
            task.cancel()

    async def _connect(self) -> ClientT:
        async with self._starting:
            if self._client is None:
                client = self._create()
                try:
                    await self._start(client)
                except BaseException:
                    self._discard(client)
                    raise
                self._client = client
            return self._client

    def _drop(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            self._discard(client)

    def _discard(self, client: ClientT) -> None:
        """Closing flushes, which takes long just when a caller should hear of a fault at once."""

        async def close() -> None:
            with suppress(KafkaUnavailableError):
                async with deadline(_CLOSE_SECONDS):
                    await self._stop(client)

        task = asyncio.create_task(close())
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)


def plain_connection(settings: KafkaSettings) -> Connection[AIOKafkaClient]:
    """For calls of Kafka's protocol that are neither a write nor a fetch."""
    return Connection(
        lambda: AIOKafkaClient(**client_options(settings)),
        AIOKafkaClient.bootstrap,
        AIOKafkaClient.close,
    )
