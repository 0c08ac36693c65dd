"""Handles, with which a caller waits for or acts on one request."""

from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, closing
from typing import Any, Generic, cast

from typing_extensions import TypeVar

from queue_service.protocol.status import Status
from queue_service.protocol.transcript import Transcript
from queue_service.sdk import streaming
from queue_service.sdk.base_client import AsyncBaseClient, BaseClient
from queue_service.sdk.operations import check_fingerprint, require_success
from queue_service.sdk.output_types import OutputType
from queue_service.sdk.streaming import Event, StreamState, new_text

S = TypeVar("S", bound=Status, default=Status, covariant=True)
"""A `TypedStatus` if the request has an output type."""


class _Submitted(Generic[S]):
    """A request's id, and the submitted body's fingerprint until a status confirms it."""

    def __init__(self, request_id: str, fingerprint: str | None, output: OutputType | None) -> None:
        self.id = request_id
        self._output = output
        self._unconfirmed = fingerprint

    def _checked(self, status: Status) -> S:
        check_fingerprint(status, self._unconfirmed)
        if status.status != "pending":
            self._unconfirmed = None
        return cast(S, self._output.parse(status) if self._output else status)


class Handle(_Submitted[S]):
    """A submitted request. Store only its `id`: `Client.get` makes a new handle from that."""

    def __init__(
        self,
        client: BaseClient,
        request_id: str,
        fingerprint: str | None = None,
        output: OutputType | None = None,
        tenant: str | None = None,
    ) -> None:
        super().__init__(request_id, fingerprint, output)
        self._client = client
        self._tenant = tenant
        self._operations = client._operations.for_tenant(tenant)

    def status(self) -> S:
        """Return the current status, without waiting."""
        return self._checked(self._client._run(self._operations.status(self.id)))

    def wait(self, timeout: float | None = None) -> S:
        """Return the status once the request has ended in any way, or raise `WaitTimeoutError`."""
        return self._checked(self._client._run(self._operations.wait(self.id, timeout)))

    def result(self, timeout: float | None = None) -> S:
        """Like `wait`, but raise `RequestFailedError` unless the request succeeded."""
        return require_success(self.wait(timeout))

    def stream(self, timeout: float | None = None) -> Generator[str, None, None]:
        """Yield the answer's text from its start, as it is generated. Raises as `result` does.

        No text is repeated. If the answer starts over and then differs from the text so far, this
        raises `StreamResetError`.
        """
        transcript = Transcript()
        with closing(self.events(timeout)) as events:
            for event in events:
                if text := new_text(transcript, event, self.id):
                    yield text

    def events(self, timeout: float | None = None) -> Generator[Event, None, None]:
        """Yield each `status`, `delta` and `reset`, and then `done`, however the request ended."""
        state = StreamState(self._operations, self.id, timeout)
        with closing(streaming.events(self._client._http, state)) as events:
            for event in events:
                if self._unconfirmed:
                    self._checked(event.status or self.status())
                yield event

    def events_url(self, expires_in: float | None = None) -> str:
        """A URL from which a browser can read this request's events.

        It lasts an hour by default.
        """
        operation = streaming.events_url(self._operations, self.id, expires_in)
        return self._client._run(operation)

    def cancel(self) -> S:
        """Cancel the request. One that has ended stays unchanged; a pending one ends on arrival."""
        return self._checked(self._client._run(self._operations.cancel(self.id)))

    def retry(self, /, **changes: Any) -> "Handle[S]":
        """Resubmit this ended request. `changes` replace its fields, and None removes one."""
        status = self._client._run(self._operations.retry(self.id, changes))
        return Handle(self._client, status.id, status.fingerprint, self._output, self._tenant)

    def redeliver(self) -> S:
        """Send this ended request's webhook again."""
        return self._checked(self._client._run(self._operations.redeliver(self.id)))

    def erase(self) -> None:
        """Permanently remove the request and its answer, in any state."""
        self._client._run(self._operations.erase(self.id))

    def __repr__(self) -> str:
        return f"Handle({self.id!r})"


class AsyncHandle(_Submitted[S]):
    """The asyncio version of `Handle`, which documents the methods."""

    def __init__(
        self,
        client: AsyncBaseClient,
        request_id: str,
        fingerprint: str | None = None,
        output: OutputType | None = None,
        tenant: str | None = None,
    ) -> None:
        super().__init__(request_id, fingerprint, output)
        self._client = client
        self._tenant = tenant
        self._operations = client._operations.for_tenant(tenant)

    async def status(self) -> S:
        return self._checked(await self._client._run(self._operations.status(self.id)))

    async def wait(self, timeout: float | None = None) -> S:
        return self._checked(await self._client._run(self._operations.wait(self.id, timeout)))

    async def result(self, timeout: float | None = None) -> S:
        return require_success(await self.wait(timeout))

    async def stream(self, timeout: float | None = None) -> AsyncGenerator[str]:
        transcript = Transcript()
        async with aclosing(self.events(timeout)) as events:
            async for event in events:
                if text := new_text(transcript, event, self.id):
                    yield text

    async def events(self, timeout: float | None = None) -> AsyncGenerator[Event]:
        state = StreamState(self._operations, self.id, timeout)
        async with aclosing(streaming.async_events(self._client._http, state)) as events:
            async for event in events:
                if self._unconfirmed:
                    self._checked(event.status or await self.status())
                yield event

    async def events_url(self, expires_in: float | None = None) -> str:
        operation = streaming.events_url(self._operations, self.id, expires_in)
        return await self._client._run(operation)

    async def cancel(self) -> S:
        return self._checked(await self._client._run(self._operations.cancel(self.id)))

    async def retry(self, /, **changes: Any) -> "AsyncHandle[S]":
        status = await self._client._run(self._operations.retry(self.id, changes))
        return AsyncHandle(self._client, status.id, status.fingerprint, self._output, self._tenant)

    async def redeliver(self) -> S:
        return self._checked(await self._client._run(self._operations.redeliver(self.id)))

    async def erase(self) -> None:
        await self._client._run(self._operations.erase(self.id))

    def __repr__(self) -> str:
        return f"AsyncHandle({self.id!r})"
