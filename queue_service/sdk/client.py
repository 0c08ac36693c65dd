"""The blocking client."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, Unpack, overload

from queue_service.protocol.admin import AuditEntry, Key, NewKey, TenantState
from queue_service.protocol.pauses import Pause, Resumption
from queue_service.protocol.selector import BulkResult
from queue_service.protocol.status import Status
from queue_service.sdk import admin, envelopes, pauses, selecting
from queue_service.sdk.admin import KeyOptions, UsageQuery
from queue_service.sdk.base_client import BaseClient
from queue_service.sdk.envelopes import Prompt
from queue_service.sdk.handles import Handle
from queue_service.sdk.mapping import Window, check_prompts
from queue_service.sdk.output_types import OutputType, TypedStatus
from queue_service.sdk.pauses import PauseScope
from queue_service.sdk.progress import progress_bar
from queue_service.sdk.selecting import Criteria, Pages
from queue_service.sdk.table_jobs import TableJob, TableT

T = TypeVar("T")


class Client(BaseClient):
    """A client of the service. It can be shared between threads.

    `url` and `api_key` default to QS_URL and QS_API_KEY. A call that meets an outage, a full
    queue or a rate limit is retried for `retry_for` seconds. With an admin key, `tenant=` makes a
    method act on another tenant's work.
    """

    @overload
    def submit(
        self, prompt: Prompt | None = None, *, output: None = None, **fields: Any
    ) -> Handle[Status]: ...
    @overload
    def submit(
        self, prompt: Prompt | None = None, *, output: type[T], **fields: Any
    ) -> Handle[TypedStatus[T]]: ...
    @overload
    def submit(
        self, prompt: Prompt | None = None, *, output: object, **fields: Any
    ) -> Handle[TypedStatus[Any]]: ...
    def submit(self, prompt: Prompt | None = None, *, output: Any = None, **fields: Any) -> Handle:
        """Submit a request, and return once it is safely stored.

        `fields` are any OpenAI chat parameters, and `custom_id`, `idempotency_key`, `priority`,
        `expires_in`, `webhook` and `metadata`. For another endpoint, give `url` and `body`.

        `output` is a type, such as a pydantic model, or a JSON schema. The answer is made to fit
        it, and is the status's `parsed`.
        """
        typed = OutputType.of(output)
        status = self._run(self._operations.submit(envelopes.build(prompt, fields, typed)))
        return Handle(self, status.id, status.fingerprint, typed)

    @overload
    def run(self, table: TableT, /, **fields: Any) -> TableT: ...
    @overload
    def run(
        self, prompt: Prompt | None = None, /, *, output: None = None, **fields: Any
    ) -> Status: ...
    @overload
    def run(
        self, prompt: Prompt | None = None, /, *, output: type[T], **fields: Any
    ) -> TypedStatus[T]: ...
    @overload
    def run(
        self, prompt: Prompt | None = None, /, *, output: object, **fields: Any
    ) -> TypedStatus[Any]: ...
    def run(self, subject: Any = None, /, *, timeout: float | None = None, **fields: Any) -> Any:
        """Run a prompt or a table to its end.

        For a prompt, this is `submit(…).result(timeout)` in one call to the service. For a table,
        it is `job(table, …).run(timeout)`.
        """
        if envelopes.is_table(subject):
            return self.job(subject, **fields).run(timeout)
        return self._run(self._operations.run_prompt(subject, fields, timeout))

    def job(self, table: TableT, /, **fields: Any) -> TableJob[TableT]:
        """Prepare a request for each row of a pandas, polars or Arrow table.

        `fields` are those of `submit`, with `{{ column }}` in their strings, or `embed` in place of
        `prompt`. The job's own are `id_column`, `journal`, `mix_revisions` and `progress`.
        """
        return TableJob(self._operations, table, fields)

    @overload
    def get(
        self, request_id: str, *, tenant: str | None = None, output: None = None
    ) -> Handle[Status]: ...
    @overload
    def get(
        self, request_id: str, *, tenant: str | None = None, output: type[T]
    ) -> Handle[TypedStatus[T]]: ...
    @overload
    def get(
        self, request_id: str, *, tenant: str | None = None, output: object
    ) -> Handle[TypedStatus[Any]]: ...
    def get(self, request_id: str, *, tenant: str | None = None, output: Any = None) -> Handle:
        """A handle for an earlier request, which parses its answer as `output`. Makes no call."""
        return Handle(self, request_id, output=OutputType.of(output), tenant=tenant)

    @overload
    def map(
        self, prompts: Iterable[Prompt], *, output: None = None, **fields: Any
    ) -> Iterator[Status]: ...
    @overload
    def map(
        self, prompts: Iterable[Prompt], *, output: type[T], **fields: Any
    ) -> Iterator[TypedStatus[T | None]]: ...
    @overload
    def map(
        self, prompts: Iterable[Prompt], *, output: object, **fields: Any
    ) -> Iterator[TypedStatus[Any]]: ...
    def map(
        self,
        prompts: Iterable[Prompt],
        *,
        window: int | None = None,
        progress: bool | None = None,
        output: Any = None,
        **fields: Any,
    ) -> Iterator[Status]:
        """Yield a status for each prompt, in order, with at most `window` submitted ahead.

        The default `window` is 10,000, or 1,000 with `expires_in`.
        A prompt that failed or was refused yields a status with an `error`. If the tenant's queue
        is full or it is over its rate, `map` waits.
        """
        check_prompts(prompts)
        ahead = Window(self._operations, window, fields, prompts, OutputType.of(output))
        return self._map(prompts, ahead, progress)

    def _map(
        self, prompts: Iterable[Prompt], ahead: Window, progress: bool | None
    ) -> Iterator[Status]:
        with progress_bar(prompts, progress) as count:
            for prompt in prompts:
                self._run(ahead.add(prompt))
                while not ahead.wants_more:
                    yield count(self._run(ahead.next_result()))
            while ahead:
                yield count(self._run(ahead.next_result()))

    def list(self, **selector: Unpack[Criteria]) -> Iterator[Status]:
        """Yield the requests that match, newest first.

        The selector is any of `status` (one or several), `model`, `batch`, `custom_id`, `metadata`
        (a dict), `created_after` and `created_before`. A request must match all that are given.
        """
        pages = Pages(self._operations, selector)
        while pages.has_more:
            yield from self._run(pages.next())

    def cancel(
        self, *, all: bool = False, dry_run: bool = False, **selector: Unpack[Criteria]
    ) -> BulkResult:
        """Cancel every unfinished request that matches, and was accepted before this call.

        With no selector, it needs `all`. A criterion that is None is refused, so that an unset
        variable can't widen the selection. `dry_run` only counts.
        """
        return self._run(
            selecting.bulk_action(self._operations, "cancel", selector, all=all, dry_run=dry_run)
        )

    def retry(
        self,
        *,
        changes: Mapping[str, Any] | None = None,
        again: bool = False,
        idempotency_key: str | None = None,
        all: bool = False,
        dry_run: bool = False,
        **selector: Unpack[Criteria],
    ) -> BulkResult:
        """Like `cancel`, but resubmit each ended request with `changes`, as bulk work.

        A request that was already retried is skipped, unless `again` is true. If the tenant's queue
        is full, this waits for room.
        """
        options = {"again": again, "all": all, "dry_run": dry_run}
        return self._run(
            selecting.retry(self._operations, selector, changes, idempotency_key, **options)
        )

    def erase(
        self, *, all: bool = False, dry_run: bool = False, **selector: Unpack[Criteria]
    ) -> BulkResult:
        """Like `cancel`, but permanently remove the requests and their answers, in any state."""
        return self._run(
            selecting.bulk_action(self._operations, "erase", selector, all=all, dry_run=dry_run)
        )

    def batches(self, *, tenant: str | None = None) -> Iterator[dict[str, Any]]:
        """Yield the tenant's batches as OpenAI's batch objects, newest first."""
        page: dict[str, Any] = {"has_more": True, "last_id": None}
        while page["has_more"]:
            page = self._run(self._operations.for_tenant(tenant).batches(page["last_id"]))
            yield from page["data"]

    def get_batch(self, batch_id: str, *, tenant: str | None = None) -> dict[str, Any]:
        """Return one batch as OpenAI's batch object."""
        return self._run(self._operations.for_tenant(tenant).get_batch(batch_id))

    def cancel_batch(self, batch_id: str, *, tenant: str | None = None) -> dict[str, Any]:
        """Cancel a batch and return it. The answers so far are kept."""
        return self._run(self._operations.for_tenant(tenant).cancel_batch(batch_id))

    def pause(self, **names: Unpack[PauseScope]) -> Pause:
        """Pause the work that matches `tenant`, `model`, `source` and `batch`, or `all` of it.

        A non-admin key pauses only its own tenant. An admin key with no `tenant` or `batch` pauses
        all tenants.
        """
        return self._run(pauses.pause(self._operations, names))

    def resume(self, **names: Unpack[PauseScope]) -> Resumption:
        """Remove the pause that has the same arguments, and report what is still paused."""
        return self._run(pauses.resume(self._operations, names))

    def pauses(self) -> Sequence[Pause]:
        """The pauses that affect the key's tenant. An admin key gets those of all tenants."""
        return self._run(pauses.list_pauses(self._operations))

    def fleet(self) -> dict[str, Any]:
        """Each model's backlog and replicas. This needs an admin key."""
        return self._run(self._operations.fleet())

    def tenants(self) -> Sequence[TenantState]:
        """The backlog, limits and budget of the key's tenant. An admin key gets all tenants."""
        return self._run(admin.list_tenants(self._operations))

    def usage(self, **query: Unpack[UsageQuery]) -> dict[str, Any]:
        """The tokens and cost of ended requests, with a group for each combination in `by`.

        Give `month`, or `since` and `until`. `tenant`, `model` and `batch` narrow it down.
        """
        return self._run(admin.usage(self._operations, query))

    def usage_csv(self, **query: Unpack[UsageQuery]) -> str:
        """The report of `usage`, as CSV."""
        return self._run(admin.usage_csv(self._operations, query))

    def create_key(self, tenant: str, **options: Unpack[KeyOptions]) -> NewKey:
        """Create an API key, with any of `admin`, `name` and `expires_in`. Needs an admin key."""
        return self._run(admin.create_key(self._operations, tenant, options))

    def list_keys(self, tenant: str | None = None) -> Sequence[Key]:
        """All keys or a tenant's, oldest first. This needs an admin key."""
        return self._run(admin.list_keys(self._operations, tenant))

    def revoke_key(self, key_id: str) -> Key:
        """Permanently revoke the key with this id. This needs an admin key."""
        return self._run(admin.revoke_key(self._operations, key_id))

    def audit(self, tenant: str | None = None) -> Iterator[AuditEntry]:
        """Yield what admins have done, newest first. This needs an admin key."""
        after = None
        while page := self._run(admin.audit_page(self._operations, tenant, after)):
            yield from page
            after = page[-1].id

    def webhook_secret(self) -> str:
        """The secret to give to `verify_webhook`."""
        return self._run(self._operations.webhook_secret())

    def rotate_webhook_secret(self, grace: float | None = None) -> str:
        """Create and return a new secret. Old ones keep signing for `grace` seconds, or a day.

        Each call creates another secret, so a call that may have reached the service is not
        retried.
        """
        return self._run(self._operations.rotate_webhook_secret(grace))


@overload
def submit(
    prompt: Prompt | None = None, *, output: None = None, **fields: Any
) -> Handle[Status]: ...
@overload
def submit(
    prompt: Prompt | None = None, *, output: type[T], **fields: Any
) -> Handle[TypedStatus[T]]: ...
@overload
def submit(
    prompt: Prompt | None = None, *, output: object, **fields: Any
) -> Handle[TypedStatus[Any]]: ...
def submit(prompt: Prompt | None = None, *, output: Any = None, **fields: Any) -> Handle:
    """`Client.submit`, to the service at QS_URL."""
    client = _shared_client(os.environ.get("QS_URL"), os.environ.get("QS_API_KEY"), os.getpid())
    handle: Handle = client.submit(prompt, output=output, **fields)
    return handle


@functools.lru_cache(maxsize=4)
def _shared_client(url: str | None, api_key: str | None, _pid: int) -> Client:
    """One for each process: a forked child must not use its parent's connections."""
    return Client(url, api_key)
