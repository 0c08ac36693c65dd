"""Submit straight to Kafka, with no API in the way."""

import asyncio
import os
import threading
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, Self, TypedDict, TypeVar, Unpack

from queue_service.acceptance.rules import fingerprint_of
from queue_service.base import strict_json, wording
from queue_service.base.backoff import backoff
from queue_service.kafka.errors import KafkaRefusedError, KafkaUnavailableError
from queue_service.kafka.records import Record
from queue_service.kafka.writer import Writer
from queue_service.protocol import ids, traceparent
from queue_service.protocol.envelope import RefusedError, parse_envelope
from queue_service.sdk import envelopes
from queue_service.sdk.async_client import AsyncClient
from queue_service.sdk.client import Client
from queue_service.sdk.envelopes import Prompt
from queue_service.sdk.errors import api_error
from queue_service.sdk.handles import AsyncHandle, Handle
from queue_service.sdk.operations import maybe_submitted
from queue_service.sdk.output_types import OutputType
from queue_service.settings import KafkaSettings, SettingsError
from queue_service.settings.loading import load_kafka_settings
from queue_service.settings.sources import DEFAULT_TENANT

T = TypeVar("T")

Servers = str | Sequence[str] | None

_TRIES = 5


class Security(TypedDict, total=False):
    """TLS and SASL options. They match the settings of the same names under `kafka`."""

    security_protocol: str
    sasl_mechanism: str
    sasl_username: str
    sasl_password: str
    ssl_ca_location: str | os.PathLike[str]
    ssl_certificate_location: str | os.PathLike[str]
    ssl_key_location: str | os.PathLike[str]
    ssl_key_password: str


class AsyncProducer:
    """`Producer`, for asyncio."""

    def __init__(
        self,
        bootstrap_servers: Servers = None,
        *,
        topic_prefix: str | None = None,
        url: str | None = None,
        api_key: str | None = None,
        **security: Unpack[Security],
    ) -> None:
        self._submitter = _Submitter(_settings(bootstrap_servers, topic_prefix, security))
        self._client = AsyncClient(url, api_key)

    async def submit(
        self, prompt: Prompt | None = None, *, output: Any = None, **fields: Any
    ) -> AsyncHandle[Any]:
        typed = OutputType.of(output)
        request_id, fingerprint = await self._submitter.submit(prompt, fields, typed)
        return AsyncHandle(self._client, request_id, fingerprint, typed)

    async def close(self) -> None:
        """Disconnect from Kafka and the API. Unlike a `Producer`'s, its handles stop working."""
        await self._submitter.writer.close()
        await self._client.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Producer:
    """Writes requests of the tenant `default` to the requests topic. Threads can share one.

    The servers default to QS_KAFKA__BOOTSTRAP_SERVERS, and each setting of `Security` to its own
    QS_KAFKA__… variable. Handles ask the API at `url` (or QS_URL) with `api_key` (or QS_API_KEY).
    The API need not be up for a submit.
    """

    def __init__(
        self,
        bootstrap_servers: Servers = None,
        *,
        topic_prefix: str | None = None,
        url: str | None = None,
        api_key: str | None = None,
        **security: Unpack[Security],
    ) -> None:
        self._submitter = _Submitter(_settings(bootstrap_servers, topic_prefix, security))
        self._client = Client(url, api_key)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def submit(
        self, prompt: Prompt | None = None, *, output: Any = None, **fields: Any
    ) -> Handle[Any]:
        """As `Client.submit`. An error that only the service can see makes the request `failed`."""
        if self._loop.is_closed():
            raise RuntimeError("This producer is closed.")
        typed = OutputType.of(output)
        request_id, fingerprint = self._run(self._submitter.submit(prompt, fields, typed))
        return Handle(self._client, request_id, fingerprint, typed)

    def close(self) -> None:
        """Disconnect from Kafka. Handles keep working."""
        if not self._loop.is_closed():
            self._run(self._submitter.writer.close())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


def _settings(servers: Servers, topic_prefix: str | None, security: Security) -> KafkaSettings:
    if stray := next((name for name in security if name not in Security.__annotations__), None):
        raise SettingsError(wording.unknown("argument", stray, Security.__annotations__))
    given = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in security.items()}
    return load_kafka_settings(given | {"bootstrap_servers": servers, "topic_prefix": topic_prefix})


class _Submitter:
    """Checks a request and writes it. Both producers use one."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._topic = settings.requests_topic
        self.writer = Writer(settings)

    async def submit(
        self, prompt: Prompt | None, fields: dict[str, Any], output: OutputType | None
    ) -> tuple[str, str | None]:
        """The request's id, and its fingerprint if the caller chose the key."""
        envelope = envelopes.build(prompt, fields, output)
        value = envelopes.encode(envelope)
        try:
            parsed = parse_envelope(strict_json.loads(value))
        except RefusedError as error:
            raise api_error(error.http_status, str(error), error.code, error.param) from None
        key = envelope["idempotency_key"]
        request_id = ids.from_key(DEFAULT_TENANT, key)
        headers = traceparent.for_record(traceparent.of_application())
        try:
            too_large = await self._write(Record(self._topic, request_id.encode(), value, headers))
        except KafkaRefusedError as error:
            raise maybe_submitted(f"{error}.", key) from None
        except KafkaUnavailableError as error:
            cause = f"{error}. Check the servers, and that the topic {self._topic} exists."
            raise maybe_submitted(cause, key) from None
        if too_large:
            limit = await self.writer.describe_limit(self._topic)
            message = f"The request is over {limit} in the topic {self._topic}."
            raise api_error(413, message, "request_too_large")
        given = prompt if isinstance(prompt, Mapping) else {}
        is_chosen = key in (fields.get("idempotency_key"), given.get("idempotency_key"))
        return request_id, fingerprint_of(parsed, None).hex() if is_chosen else None

    async def _write(self, record: Record) -> list[int]:
        for failures in range(1, _TRIES):
            try:
                return await self.writer.write([record])
            except KafkaRefusedError:
                raise
            except KafkaUnavailableError:
                await asyncio.sleep(backoff(failures, first=0.5, cap=4))
        return await self.writer.write([record])
