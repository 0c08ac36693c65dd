"""The asyncio client. Its methods are those of `Client`, which documents them."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from typing import Any, Self, TypeVar, cast

import httpx

from queue_service.sdk import envelopes
from queue_service.sdk.envelopes import Prompt
from queue_service.sdk.handles import AsyncHandle
from queue_service.sdk.mapping import Window, check_prompts
from queue_service.sdk.operations import Call, Operation, Operations, Reply
from queue_service.sdk.progress import progress_bar
from queue_service.status import State, Status

T = TypeVar("T")


class AsyncClient:
    def __init__(
        self, url: str | None = None, api_key: str | None = None, *, retry_for: float = 60
    ) -> None:
        self._operations = Operations(url, api_key, retry_for)
        self._http = httpx.AsyncClient(**self._operations.http_options())

    async def submit(self, prompt: Prompt | None = None, **fields: Any) -> AsyncHandle:
        status = await self._run(self._operations.submit(envelopes.build(prompt, fields)))
        return self.get(status.id)

    def get(self, request_id: str) -> AsyncHandle:
        return AsyncHandle(self, request_id)

    async def map(
        self,
        prompts: Iterable[Prompt] | AsyncIterable[Prompt],
        *,
        window: int = 1000,
        progress: bool | None = None,
        **fields: Any,
    ) -> AsyncIterator[Status]:
        check_prompts(prompts)
        ahead = Window(self._operations, window, fields)
        with progress_bar(prompts, progress) as count:
            async for prompt in _each(prompts):
                await self._run(ahead.add(prompt))
                while not ahead.wants_more:
                    yield count(await self._run(ahead.next_result()))
            while ahead:
                yield count(await self._run(ahead.next_result()))

    async def list(
        self, *, status: State | None = None, model: str | None = None, custom_id: str | None = None
    ) -> AsyncIterator[Status]:
        filters = {"status": status, "model": model, "custom_id": custom_id}
        after = None
        while True:
            page, after = await self._run(self._operations.page(after, filters))
            for item in page:
                yield item
            if after is None:
                return

    async def fleet(self) -> dict[str, Any]:
        return await self._run(self._operations.fleet())

    async def webhook_secret(self) -> str:
        return await self._run(self._operations.webhook_secret())

    async def rotate_webhook_secret(self, grace: float | None = None) -> str:
        return await self._run(self._operations.rotate_webhook_secret(grace))

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run(self, operation: Operation[T]) -> T:
        reply: Reply = None
        while True:
            try:
                step = operation.send(reply)
            except StopIteration as end:
                return cast(T, end.value)
            reply = await self._take(step)

    async def _take(self, step: Call | float) -> Reply:
        if not isinstance(step, Call):
            await asyncio.sleep(step)
            return None
        try:
            return await self._http.send(step.to_request(self._http))
        except httpx.RequestError as error:
            return error


async def _each(items: Iterable[T] | AsyncIterable[T]) -> AsyncIterator[T]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item
