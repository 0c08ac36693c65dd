"""Validate a batch's file, and admit its lines in run order."""

import asyncio
import io
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, TypeVar, cast

import orjson
import structlog

from queue_service.acceptance.rules import Arrival, accept, accept_as_failed
from queue_service.base import strict_json
from queue_service.base.event_loop import cooperative
from queue_service.consumers.batches.checking import FileError, LineValidator
from queue_service.consumers.batches.closing import stop_lines
from queue_service.consumers.batches.spool import Spool
from queue_service.consumers.periodic import retry
from queue_service.ledger.batches import batch_lines, batch_work
from queue_service.ledger.batches.batch_work import Job
from queue_service.ledger.db.database import Database
from queue_service.ledger.files.files import FileGoneError
from queue_service.ledger.queue import admission
from queue_service.ledger.queue.completion import BATCH_STOPS
from queue_service.ledger.tenants.rates import RateLimiter
from queue_service.protocol import ids, traceparent
from queue_service.protocol.envelope import RefusedError
from queue_service.protocol.request import Request
from queue_service.settings import Settings
from queue_service.storage.store import FileStore

BACKLOG_SHARE = 0.9
"""The share of `max_queued` that batches may fill. The rest is for the tenant's other requests."""

_MAX_EXTRA_LINES = 1000

T = TypeVar("T")

_FULL_SECONDS = 0.2
_GONE = FileError(None, "file_not_found", "The input file was removed before it was fully read.")

log = structlog.get_logger()


class _ThreadedSpool:
    """A spool, and the thread on which its methods run."""

    def __init__(self, spool: Spool) -> None:
        self.spool = spool
        self._thread = ThreadPoolExecutor(1)

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._thread.submit(work, *arguments))

    def close(self) -> None:
        self.spool.interrupt()
        self._thread.submit(self.spool.close)
        self._thread.shutdown(wait=False)


class LoadJob:
    """The job of loading one batch."""

    def __init__(
        self,
        settings: Settings,
        database: Database,
        store: FileStore,
        turn: asyncio.Lock,
        rates: RateLimiter,
        job: Job,
    ) -> None:
        """Loaders share the lock `turn`, so that intake waits behind at most one group, and two
        loaders don't count the same free room.
        """
        self._turn = turn
        self._rates = rates
        self._settings = settings
        self._database = database
        self._store = store
        self._job = job
        self._is_resumed = job.batch.total is not None
        self._validator = LineValidator(
            job.batch.endpoint, settings, job.batch.tenant, has_passed=self._is_resumed
        )
        self._metadata = orjson.loads(job.batch.metadata or b"null")
        self._spool = Spool()
        self._lines = _ThreadedSpool(self._spool)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                stopping = tasks.create_task(self._stop_lines_when_asked())
                await self._load()
                stopping.cancel()
        finally:
            self._lines.close()

    async def _load(self) -> None:
        if errors := await self._read():
            encoded = strict_json.dumps([error._asdict() for error in errors])
            await self._ask(
                batch_work.mark_loaded if self._is_resumed else batch_work.fail, encoded
            )
            return
        models = self._validator.models
        if self._is_resumed and models - {self._job.batch.model}:
            # An alias or the default model may have been pointed elsewhere since the first lines.
            await self._ask(batch_work.mark_mixed)
        model = next(iter(models)) if len(models) == 1 else None
        if await self._ask(batch_work.begin, self._spool.total, model):
            await self._drop_admitted()
            await self._rank()
            await self._admit_all(self._lines)
            await self._ask(batch_work.mark_loaded)

    async def _read(self) -> list[FileError]:
        batch = self._job.batch
        # Closing them also stops a thread that still reads.
        with ExitStack() as copies:
            try:
                file = await self._copy(batch.input_file_id, copies)
                failures = batch.only_file_id and await self._copy(batch.only_file_id, copies)
            except FileGoneError:
                return [_GONE]
            only = (orjson.loads(line)["line"] for line in failures) if failures else None
            fill = partial(self._spool.fill, reorder=batch.run_order == "prefix")
            return await self._lines.run(fill, file, self._validator, only)

    async def _copy(self, file_id: str, copies: ExitStack) -> io.BufferedReader:
        file = copies.enter_context(tempfile.TemporaryFile())  # noqa: SIM115

        async def from_the_start() -> None:
            file.seek(0)
            async for part in self._store.read(file_id):
                await self._lines.run(file.write, part)
            file.seek(0)

        await retry("batches", from_the_start)
        return cast(io.BufferedReader, file)

    async def _drop_admitted(self) -> None:
        """Skip lines that are already admitted. This only saves time: admission is idempotent."""
        find = partial(batch_lines.admitted_after, self._database, self._job.batch.id)
        last = 0
        while lines := await retry("batches", partial(find, last)):
            await self._lines.run(self._spool.drop, lines)
            last = lines[-1]

    async def _rank(self) -> None:
        """Rank the lines. If that takes long, admit the file's first lines meanwhile."""
        if not self._spool.is_slow_to_rank:
            await self._lines.run(self._spool.rank)
            return
        with closing(_ThreadedSpool(await self._lines.run(self._spool.split_head))) as head:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._lines.run(self._spool.rank))
                await self._admit_all(head)

    async def _admit_all(self, lines: _ThreadedSpool) -> None:
        while group := await lines.run(lines.spool.take):
            requests = [self._request(*line) async for line in cooperative(group)]
            while requests:
                count = await retry("batches", partial(self._admit_some, requests))
                del requests[:count]
                self._job.is_waiting = bool(requests)
                if not count:
                    await asyncio.sleep(_FULL_SECONDS)

    async def _admit_some(self, requests: list[Request]) -> int:
        """Admit those that the limits allow, or all if the batch stopped. Return the count."""
        batch = self._job.batch
        limits = self._settings.tenant(batch.tenant)
        rate = None if batch.stop else limits.parsed_rate
        async with self._turn:
            if rate:
                requests = requests[: self._rates.room_for_bulk(batch.tenant, rate)]
            if requests and not batch.stop:
                backlogs = await batch_lines.backlogs(self._database, batch.tenant, batch.id)
                requests = requests[: room(limits.max_queued, *backlogs)]
            if requests:
                await admission.admit(self._database, requests, {})
            if rate:
                await self._rates.spend(batch.tenant, rate, len(requests))
        return len(requests)

    async def _stop_lines_when_asked(self) -> None:
        """End the admitted lines as soon as the batch stops, without waiting for the rest."""
        while (stop := self._job.batch.stop) is None:  # noqa: ASYNC110
            await asyncio.sleep(_FULL_SECONDS)
        await stop_lines(self._database, self._job.batch.id, stop)

    def _request(self, line: int, data: bytes) -> Request:
        batch = self._job.batch
        document = strict_json.loads(data)
        # A line's id comes from its line number, so it runs once whatever its key.
        document.pop("idempotency_key", None)
        if document.get("priority") is None and batch.priority is not None:
            document["priority"] = batch.priority
        its_id = ids.from_line(batch.id, line)
        trace = batch.trace if line <= traceparent.MAX_IN_ONE_TRACE else None
        arrival = Arrival(batch.tenant, batch.created_at, its_id, batch_id=batch.id, trace=trace)
        arrival.keeps_order = batch.run_order == "file"
        arrival.key_id, arrival.batch_metadata = batch.key_id, self._metadata
        if batch.stop:
            return accept_as_failed(document, arrival, self._settings, BATCH_STOPS[batch.stop])
        try:
            return accept(document, arrival, self._settings)
        except RefusedError as error:
            refusal = error
        except Exception as error:
            # A bug of ours, which the same line would trigger again on every retry.
            log.exception("a line can't be read", batch=batch.id, line=line)
            message = f"The service can't read it: {type(error).__name__}."
            refusal = RefusedError("invalid_request", message)
        return accept_as_failed(document, arrival, self._settings, refusal)

    async def _ask(self, step: Callable[..., Any], *arguments: Any) -> Any:
        return await retry("batches", partial(step, self._database, self._job, *arguments))


def room(max_queued: int, backlog: int, own: int) -> int:
    """Return how many lines a batch may admit now.

    Each batch may have a few lines beyond the share, because the work that fills it may be paused.
    """
    share = max(int(max_queued * BACKLOG_SHARE), 1)
    few = min(max((max_queued - share) // 10, 1), _MAX_EXTRA_LINES)
    return max(share - backlog, min(few - own, max_queued - backlog), 0)
