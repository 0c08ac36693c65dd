"""Deadlines for calls to Kafka, and clients that are made anew when they fail."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from aiokafka.client import AIOKafkaClient
from aiokafka.errors import KafkaError

from queue_service.kafka.dials import Dials
from queue_service.kafka.errors import KafkaUnavailableError as KafkaUnavailableError
from queue_service.kafka.errors import of_call
from queue_service.kafka.sockets import Sockets
from queue_service.kafka.tls import tls_context
from queue_service.settings import KafkaSettings

DEADLINE_SECONDS = 5
_CLOSE_SECONDS = 2

ClientT = TypeVar("ClientT")


def client_options(settings: KafkaSettings) -> dict[str, Any]:
    options: dict[str, Any] = {
        "bootstrap_servers": settings.servers,
        "client_id": "queue-service",
        "request_timeout_ms": DEADLINE_SECONDS * 1000,
        "security_protocol": settings.security_protocol,
        "ssl_context": tls_context(settings) if settings.uses_tls else None,
    }
    if settings.sasl_password:
        options["sasl_mechanism"] = settings.sasl_mechanism
        options["sasl_plain_username"] = settings.sasl_username
        options["sasl_plain_password"] = settings.sasl_password.get_secret_value()
    return options


@asynccontextmanager
async def deadline(seconds: float = DEADLINE_SECONDS) -> AsyncIterator[None]:
    """aiokafka retries many calls for ever, so each one is made under this."""
    before = _cancellations()
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise KafkaUnavailableError(f"Kafka did not answer within {seconds} s") from None
    except (KafkaError, OSError) as error:
        raise of_call(error) from error
    except asyncio.CancelledError:
        # aiokafka lets the cancellation of its own tasks escape, which would end ours in silence.
        raise KafkaUnavailableError("Kafka's client gave up on a call") from None
    finally:
        # It also swallows ours, and a consumer that was told to stop would then run on.
        if _cancellations() > before:
            raise asyncio.CancelledError


def _cancellations() -> int:
    task = asyncio.current_task()
    return task.cancelling() if task else 0


@dataclass(eq=False, slots=True)
class _Held(Generic[ClientT]):
    client: ClientT
    plain: AIOKafkaClient
    sockets: Sockets
    users: int = 0


class Connection(Generic[ClientT]):
    """One aiokafka client, started on first use, and replaced after a call on it has failed.

    `create` gives the client, and the plain one inside it, which holds the sockets.
    """

    def __init__(
        self,
        create: Callable[[], tuple[ClientT, AIOKafkaClient]],
        start: Callable[[ClientT], Awaitable[None]],
        stop: Callable[[ClientT], Awaitable[None]],
    ) -> None:
        self._create, self._start, self._stop = create, start, stop
        self._held: _Held[ClientT] | None = None
        self._last_start: Dials | None = None
        self._starting = asyncio.Lock()
        self._closing: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def use(self, seconds: float = DEADLINE_SECONDS) -> AsyncIterator[ClientT]:
        held = None
        try:
            async with deadline(seconds):
                held = self._held or await self._connect()
                held.users += 1
                yield held.client
        except KafkaUnavailableError as error:
            if held is self._held:
                self._held = None
            if dials := held.sockets.outcomes if held else self._last_start:
                raise dials.explain(error, at_start=held is None) from error.__cause__
            raise
        finally:
            if held is not None:
                held.users -= 1
                if held is not self._held:
                    self._discard(held)

    async def close(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            self._discard(held)
        if self._closing:
            await asyncio.wait(self._closing, timeout=_CLOSE_SECONDS)

    async def _connect(self) -> _Held[ClientT]:
        async with self._starting:
            if self._held is None:
                self._last_start = None
                client, plain = self._create()
                held = _Held(client, plain, Sockets(plain))
                self._last_start = held.sockets.outcomes
                try:
                    with self._last_start.watched():
                        await self._start(client)
                except BaseException:
                    self._discard(held)
                    raise
                held.sockets.outcomes.forget()
                self._held = held
            return self._held

    def _discard(self, held: _Held[ClientT]) -> None:
        """Calls that are under way may still succeed, so the last of them ends the client."""
        if not held.users:
            held.sockets.cut()
            task = asyncio.create_task(self._end(held))
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)

    async def _end(self, held: _Held[ClientT]) -> None:
        # A stop can be cut short from within, and then leaves the plain client running.
        for step in (lambda: self._stop(held.client), held.plain.close):
            with suppress(KafkaUnavailableError):
                async with deadline(_CLOSE_SECONDS):
                    await step()


def plain_connection(settings: KafkaSettings) -> Connection[AIOKafkaClient]:
    """For calls of Kafka's protocol that are neither a write nor a fetch."""

    def create() -> tuple[AIOKafkaClient, AIOKafkaClient]:
        client = AIOKafkaClient(**client_options(settings))
        return client, client

    return Connection(create, AIOKafkaClient.bootstrap, AIOKafkaClient.close)
