"""The only code that touches aiokafka's private members.

Each workaround changes one client of ours and never the library, so an application that also uses
aiokafka is not affected. In tests/kafka, a `test_aiokafka_…` shows each fault in plain aiokafka.
When one of those tests fails after an upgrade, delete its workaround.
"""

import asyncio
import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.client import AIOKafkaClient
from aiokafka.conn import create_conn
from aiokafka.errors import KafkaConnectionError, KafkaError
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.record.default_records import _DefaultRecordBatchPy

from queue_service.kafka.errors import ConnectErrors


def _substitute(instance: Any, method: str, **names: Any) -> None:
    """Give `instance` its own copy of a method, which sees `names` in place of module globals."""
    original = getattr(type(instance), method)
    copy = FunctionType(original.__code__, original.__globals__ | names)
    copy.__kwdefaults__ = original.__kwdefaults__
    setattr(instance, method, MethodType(copy, instance))


class Sockets:
    """Tracks a client's connections, to work around two faults.

    aiokafka only logs why a connection failed. Its caller gets "unable to bootstrap", or nothing
    until a deadline passes. So the causes are kept in `errors`.

    Every way to stop a client waits for the broker, so with a frozen broker its tasks, sockets and
    buffers stay behind. After `abort`, every call fails at once, and the client stops at once.
    """

    def __init__(self, client: AIOKafkaClient) -> None:
        self.errors = ConnectErrors()
        self._connecting: set[asyncio.Timeout] = set()
        self._transports: set[asyncio.WriteTransport] = set()
        self._is_aborted = False
        _substitute(client, "bootstrap", create_conn=self._connect)
        _substitute(client, "_get_conn", create_conn=self._connect)
        self._get_conn, client._get_conn = client._get_conn, self._get_unless_aborted

    def abort(self) -> None:
        self._is_aborted = True
        for scope in self._connecting:
            if not scope.expired():
                scope.reschedule(0)
        while self._transports:
            _abort(self._transports.pop())

    async def _get_unless_aborted(self, node: Any, **options: Any) -> Any:
        if not self._is_aborted:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as scope:
                    self._connecting.add(scope)
                    try:
                        return await self._get_conn(node, **options)
                    finally:
                        self._connecting.discard(scope)
        return None

    async def _connect(self, host: str, port: int, **options: Any) -> Any:
        address, protocol = f"{host}:{port}", options["security_protocol"]
        try:
            connection = await create_conn(host, port, **options)
        except (OSError, KafkaError) as error:
            self.errors.record_failure(address, protocol, error)
            raise
        self.errors.record_success(address, protocol)
        if connection.connected():
            self._transports.add(connection._writer.transport)
        for ended in [t for t in self._transports if self._is_aborted or t.is_closing()]:
            self._transports.remove(ended)
            _abort(ended)
        return connection


def _abort(transport: asyncio.WriteTransport) -> None:
    # A transport that is closing with nothing left to send ends by itself, and may have already.
    if not transport.is_closing() or transport.get_write_buffer_size():
        transport.abort()


async def stop_without_flush(producer: AIOKafkaProducer) -> None:
    """aiokafka's `stop` retries unsent records for ever, though their writers have given up."""
    try:
        await producer._sender.close()
    finally:
        unsent = producer._message_accumulator
        # Nobody waits for these futures, and asyncio would log the failure of each.
        for batch in itertools.chain.from_iterable(unsent._batches.values()):
            batch._drain_waiter.cancel()
            if batch.retry_count:  # Its callback expects to find it there.
                unsent._pending_batches.add(batch)
        unsent.fail_all(KafkaConnectionError("The writer has stopped."))
        await producer.stop()


def client_of(consumer: AIOKafkaConsumer) -> AIOKafkaClient:
    return consumer._client


def never_create_topics(client: AIOKafkaClient) -> None:
    """aiokafka lets brokers create the topics it asks about, which brings a deleted one back."""

    def request(topics: list[str] | None) -> MetadataRequest:
        return MetadataRequest(topics, allow_auto_topic_creation=not topics)

    _substitute(client, "_metadata_update", MetadataRequest=request)


def parse_fetches_with(consumer: AIOKafkaConsumer, parser: Callable[[bytes], Any]) -> None:
    """aiokafka decompresses a batch with no size limit. Call this after `start`."""
    _substitute(consumer._fetcher, "_proc_fetch_request", MemoryRecords=parser)


def records_with_any_headers(batch: bytes) -> Iterator[Any]:
    """aiokafka raises on a header name that is not UTF-8, and can never read past that record."""
    records: Iterator[Any] = iter(_DefaultRecordBatchPy(batch))
    vars(records)["_buffer"] = _LenientBuffer(vars(records)["_buffer"])
    return records


class _LenientBuffer(bytearray):
    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return _LenientBuffer(part) if isinstance(index, slice) else part

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)
