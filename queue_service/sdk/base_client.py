"""The I/O of the two clients: their HTTP connections, and the loop that runs an operation.

A handle needs only this part of its client.
"""

import asyncio
import time
from typing import Self, TypeVar, cast

import httpx

from queue_service.sdk.calls import Call, CallResult, Operation
from queue_service.sdk.operations import Operations

T = TypeVar("T")


class BaseClient:
    """Runs operations with blocking I/O."""

    def __init__(
        self, url: str | None = None, api_key: str | None = None, *, retry_for: float = 60
    ) -> None:
        self._operations = Operations(url, api_key, retry_for)
        self._http = httpx.Client(**self._operations.http_options())

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, operation: Operation[T]) -> T:
        reply: CallResult = None
        while True:
            try:
                step = operation.send(reply)
            except StopIteration as end:
                return cast(T, end.value)
            reply = self._take(step)

    def _take(self, step: Call | float) -> CallResult:
        if not isinstance(step, Call):
            time.sleep(step)
            return None
        try:
            return self._http.send(step.to_request(self._http))
        except httpx.RequestError as error:
            return error


class AsyncBaseClient:
    """Runs operations with asyncio."""

    def __init__(
        self, url: str | None = None, api_key: str | None = None, *, retry_for: float = 60
    ) -> None:
        self._operations = Operations(url, api_key, retry_for)
        self._http = httpx.AsyncClient(**self._operations.http_options())

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run(self, operation: Operation[T]) -> T:
        reply: CallResult = None
        while True:
            try:
                step = operation.send(reply)
            except StopIteration as end:
                return cast(T, end.value)
            reply = await self._take(step)

    async def _take(self, step: Call | float) -> CallResult:
        if not isinstance(step, Call):
            await asyncio.sleep(step)
            return None
        try:
            return await self._http.send(step.to_request(self._http))
        except httpx.RequestError as error:
            return error
