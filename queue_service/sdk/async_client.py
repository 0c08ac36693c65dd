"""The asyncio client."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping, Sequence
from typing import Any, TypeVar, Unpack, overload

from queue_service.protocol.admin import AuditEntry, Key, NewKey, TenantState
from queue_service.protocol.pauses import Pause, Resumption
from queue_service.protocol.selector import BulkResult
from queue_service.protocol.status import Status
from queue_service.sdk import admin, envelopes, pauses, selecting
from queue_service.sdk.admin import KeyOptions, UsageQuery
from queue_service.sdk.base_client import AsyncBaseClient
from queue_service.sdk.envelopes import Prompt
from queue_service.sdk.handles import AsyncHandle
from queue_service.sdk.mapping import Window, check_prompts
from queue_service.sdk.output_types import OutputType, TypedStatus
from queue_service.sdk.pauses import PauseScope
from queue_service.sdk.progress import progress_bar
from queue_service.sdk.selecting import Criteria, Pages
from queue_service.sdk.table_jobs import AsyncTableJob, TableT

T = TypeVar("T")


class AsyncClient(AsyncBaseClient):
    """The asyncio version of `Client`, which documents the methods."""

    @overload
    async def submit(
        self, prompt: Prompt | None = None, *, output: None = None, **fields: Any
    ) -> AsyncHandle[Status]: ...
    @overload
    async def submit(
        self, prompt: Prompt | None = None, *, output: type[T], **fields: Any
    ) -> AsyncHandle[TypedStatus[T]]: ...
    @overload
    async def submit(
        self, prompt: Prompt | None = None, *, output: object, **fields: Any
    ) -> AsyncHandle[TypedStatus[Any]]: ...
    async def submit(
        self, prompt: Prompt | None = None, *, output: Any = None, **fields: Any
    ) -> AsyncHandle:
        typed = OutputType.of(output)
        status = await self._run(self._operations.submit(envelopes.build(prompt, fields, typed)))
        return AsyncHandle(self, status.id, status.fingerprint, typed)

    @overload
    async def run(self, table: TableT, /, **fields: Any) -> TableT: ...
    @overload
    async def run(
        self, prompt: Prompt | None = None, /, *, output: None = None, **fields: Any
    ) -> Status: ...
    @overload
    async def run(
        self, prompt: Prompt | None = None, /, *, output: type[T], **fields: Any
    ) -> TypedStatus[T]: ...
    @overload
    async def run(
        self, prompt: Prompt | None = None, /, *, output: object, **fields: Any
    ) -> TypedStatus[Any]: ...
    async def run(
        self, subject: Any = None, /, *, timeout: float | None = None, **fields: Any
    ) -> Any:
        if envelopes.is_table(subject):
            return await self.job(subject, **fields).run(timeout)
        return await self._run(self._operations.run_prompt(subject, fields, timeout))

    def job(self, table: TableT, /, **fields: Any) -> AsyncTableJob[TableT]:
        return AsyncTableJob(self._operations, table, fields)

    @overload
    def get(
        self, request_id: str, *, tenant: str | None = None, output: None = None
    ) -> AsyncHandle[Status]: ...
    @overload
    def get(
        self, request_id: str, *, tenant: str | None = None, output: type[T]
    ) -> AsyncHandle[TypedStatus[T]]: ...
    @overload
    def get(
        self, request_id: str, *, tenant: str | None = None, output: object
    ) -> AsyncHandle[TypedStatus[Any]]: ...
    def get(self, request_id: str, *, tenant: str | None = None, output: Any = None) -> AsyncHandle:
        return AsyncHandle(self, request_id, output=OutputType.of(output), tenant=tenant)

    @overload
    def map(
        self,
        prompts: Iterable[Prompt] | AsyncIterable[Prompt],
        *,
        output: None = None,
        **fields: Any,
    ) -> AsyncIterator[Status]: ...
    @overload
    def map(
        self, prompts: Iterable[Prompt] | AsyncIterable[Prompt], *, output: type[T], **fields: Any
    ) -> AsyncIterator[TypedStatus[T | None]]: ...
    @overload
    def map(
        self, prompts: Iterable[Prompt] | AsyncIterable[Prompt], *, output: object, **fields: Any
    ) -> AsyncIterator[TypedStatus[Any]]: ...
    def map(
        self,
        prompts: Iterable[Prompt] | AsyncIterable[Prompt],
        *,
        window: int | None = None,
        progress: bool | None = None,
        output: Any = None,
        **fields: Any,
    ) -> AsyncIterator[Status]:
        check_prompts(prompts)
        ahead = Window(self._operations, window, fields, prompts, OutputType.of(output))
        return self._map(prompts, ahead, progress)

    async def _map(
        self,
        prompts: Iterable[Prompt] | AsyncIterable[Prompt],
        ahead: Window,
        progress: bool | None,
    ) -> AsyncIterator[Status]:
        with progress_bar(prompts, progress) as count:
            async for prompt in _each(prompts):
                await self._run(ahead.add(prompt))
                while not ahead.wants_more:
                    yield count(await self._run(ahead.next_result()))
            while ahead:
                yield count(await self._run(ahead.next_result()))

    async def list(self, **selector: Unpack[Criteria]) -> AsyncIterator[Status]:
        pages = Pages(self._operations, selector)
        while pages.has_more:
            for status in await self._run(pages.next()):
                yield status

    async def cancel(
        self, *, all: bool = False, dry_run: bool = False, **selector: Unpack[Criteria]
    ) -> BulkResult:
        return await self._run(
            selecting.bulk_action(self._operations, "cancel", selector, all=all, dry_run=dry_run)
        )

    async def retry(
        self,
        *,
        changes: Mapping[str, Any] | None = None,
        again: bool = False,
        idempotency_key: str | None = None,
        all: bool = False,
        dry_run: bool = False,
        **selector: Unpack[Criteria],
    ) -> BulkResult:
        options = {"again": again, "all": all, "dry_run": dry_run}
        return await self._run(
            selecting.retry(self._operations, selector, changes, idempotency_key, **options)
        )

    async def erase(
        self, *, all: bool = False, dry_run: bool = False, **selector: Unpack[Criteria]
    ) -> BulkResult:
        return await self._run(
            selecting.bulk_action(self._operations, "erase", selector, all=all, dry_run=dry_run)
        )

    async def batches(self, *, tenant: str | None = None) -> AsyncIterator[dict[str, Any]]:
        page: dict[str, Any] = {"has_more": True, "last_id": None}
        while page["has_more"]:
            page = await self._run(self._operations.for_tenant(tenant).batches(page["last_id"]))
            for batch in page["data"]:
                yield batch

    async def get_batch(self, batch_id: str, *, tenant: str | None = None) -> dict[str, Any]:
        return await self._run(self._operations.for_tenant(tenant).get_batch(batch_id))

    async def cancel_batch(self, batch_id: str, *, tenant: str | None = None) -> dict[str, Any]:
        return await self._run(self._operations.for_tenant(tenant).cancel_batch(batch_id))

    async def pause(self, **names: Unpack[PauseScope]) -> Pause:
        return await self._run(pauses.pause(self._operations, names))

    async def resume(self, **names: Unpack[PauseScope]) -> Resumption:
        return await self._run(pauses.resume(self._operations, names))

    async def pauses(self) -> Sequence[Pause]:
        return await self._run(pauses.list_pauses(self._operations))

    async def fleet(self) -> dict[str, Any]:
        return await self._run(self._operations.fleet())

    async def tenants(self) -> Sequence[TenantState]:
        return await self._run(admin.list_tenants(self._operations))

    async def usage(self, **query: Unpack[UsageQuery]) -> dict[str, Any]:
        return await self._run(admin.usage(self._operations, query))

    async def usage_csv(self, **query: Unpack[UsageQuery]) -> str:
        return await self._run(admin.usage_csv(self._operations, query))

    async def create_key(self, tenant: str, **options: Unpack[KeyOptions]) -> NewKey:
        return await self._run(admin.create_key(self._operations, tenant, options))

    async def list_keys(self, tenant: str | None = None) -> Sequence[Key]:
        return await self._run(admin.list_keys(self._operations, tenant))

    async def revoke_key(self, key_id: str) -> Key:
        return await self._run(admin.revoke_key(self._operations, key_id))

    async def audit(self, tenant: str | None = None) -> AsyncIterator[AuditEntry]:
        after = None
        while page := await self._run(admin.audit_page(self._operations, tenant, after)):
            for entry in page:
                yield entry
            after = page[-1].id

    async def webhook_secret(self) -> str:
        return await self._run(self._operations.webhook_secret())

    async def rotate_webhook_secret(self, grace: float | None = None) -> str:
        return await self._run(self._operations.rotate_webhook_secret(grace))


async def _each(items: Iterable[T] | AsyncIterable[T]) -> AsyncIterator[T]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item
