"""Submit straight to Kafka, with no API in the way."""

import asyncio
import os
import threading
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from typing import Any, Self, TypeVar

from queue_service import ids, strict_json
from queue_service.backoff import backoff
from queue_service.envelope import RefusedError, parse_envelope
from queue_service.kafka.connection import KafkaUnavailableError
from queue_service.kafka.writer import Record, Writer
from queue_service.sdk import envelopes
from queue_service.sdk.async_client import AsyncClient
from queue_service.sdk.client import Client
from queue_service.sdk.envelopes import Prompt
from queue_service.sdk.errors import api_error
from queue_service.sdk.handles import AsyncHandle, Handle
from queue_service.sdk.operations import maybe_submitted
from queue_service.settings import KafkaSettings
from queue_service.settings.service import DEFAULT_TENANT

T = TypeVar("T")

Servers = str | Sequence[str] | None

_TRIES = 5


class AsyncProducer:
    """`Producer`, for asyncio."""

    def __init__(
        self,
        bootstrap_servers: Servers = None,
        *,
        topic_prefix: str | None = None,
        url: str | None = None,
        api_key: str | None = None,
    ) -> None:
        self._door = _Door(bootstrap_servers, topic_prefix)
        self._client = AsyncClient(url, api_key)

    async def submit(self, prompt: Prompt | None = None, **fields: Any) -> AsyncHandle:
        return self._client.get(await self._door.submit(prompt, fields))

    async def close(self) -> None:
        await self._door.writer.close()
        await self._client.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Producer:
    """Writes requests of the tenant `default` to the requests topic. Threads can share one.

    The servers default to QS_KAFKA__BOOTSTRAP_SERVERS. Handles ask the API at `url` (or QS_URL)
    with `api_key` (or QS_API_KEY). It need not be up for a submit.
    """

    def __init__(
        self,
        bootstrap_servers: Servers = None,
        *,
        topic_prefix: str | None = None,
        url: str | None = None,
        api_key: str | None = None,
    ) -> None:
        self._door = _Door(bootstrap_servers, topic_prefix)
        self._client = Client(url, api_key)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def submit(self, prompt: Prompt | None = None, **fields: Any) -> Handle:
        """As `Client.submit`. A fault that only the service can see makes the request `failed`."""
        if self._loop.is_closed():
            raise RuntimeError("This producer is closed.")
        return self._client.get(self._run(self._door.submit(prompt, fields)))

    def close(self) -> None:
        """Leave Kafka. Handles go on working."""
        if not self._loop.is_closed():
            self._run(self._door.writer.close())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


class _Door:
    def __init__(self, servers: Servers, topic_prefix: str | None) -> None:
        given = {
            "bootstrap_servers": servers or os.environ.get("QS_KAFKA__BOOTSTRAP_SERVERS"),
            "topic_prefix": topic_prefix or os.environ.get("QS_KAFKA__TOPIC_PREFIX"),
        }
        settings = KafkaSettings.model_validate({k: v for k, v in given.items() if v})
        self._topic = settings.requests_topic
        self.writer = Writer(settings)

    async def submit(self, prompt: Prompt | None, fields: dict[str, Any]) -> str:
        envelope = envelopes.build(prompt, fields)
        value = envelopes.encode(envelope)
        try:
            parse_envelope(strict_json.loads(value))
        except RefusedError as error:
            raise api_error(error.http_status, str(error), error.code, error.param) from None
        key = envelope["idempotency_key"]
        request_id = ids.from_key(DEFAULT_TENANT, key)
        try:
            too_large = await self._write(Record(self._topic, request_id.encode(), value))
        except KafkaUnavailableError as error:
            cause = f"{error}. Check the servers, and that the topic {self._topic} exists."
            raise maybe_submitted(cause, key) from None
        if too_large:
            message = f"The request is larger than max.message.bytes of the topic {self._topic}."
            raise api_error(413, message, "request_too_large")
        return request_id

    async def _write(self, record: Record) -> list[int]:
        for failures in range(1, _TRIES):
            with suppress(KafkaUnavailableError):
                return await self.writer.write([record])
            await asyncio.sleep(backoff(failures, first=0.5, cap=4))
        return await self.writer.write([record])
