"""End the lines that a batch has left, and write its output and error files."""

import asyncio
import math
from contextlib import suppress
from functools import partial

from queue_service.consumers.periodic import retry
from queue_service.ledger.batches import batch_lines, batch_output, batch_work
from queue_service.ledger.batches.batch_work import Job
from queue_service.ledger.db.database import Database, LedgerUnavailableError
from queue_service.settings import Settings
from queue_service.storage.drafts import DraftFile
from queue_service.storage.store import FileStore

_BUSY_SECONDS = 0.02


class CloseJob:
    """The job of closing one batch."""

    def __init__(self, settings: Settings, database: Database, store: FileStore, job: Job) -> None:
        self._database = database
        self._store = store
        self._job = job
        self._lifetime = min(job.batch.output_seconds or math.inf, settings.retention.files)

    async def run(self) -> None:
        if stop := self._job.batch.stop:
            await stop_lines(self._database, self._job.batch.id, stop)
        is_erased = self._job.batch.is_erased
        written = {} if is_erased else await retry("batches", self._write_files)
        end = partial(batch_work.end, self._database, self._job, written, self._lifetime)
        await retry("batches", end)

    async def _write_files(self) -> dict[str, str]:
        drafts: dict[str, DraftFile] = {}
        try:
            await self._fill(drafts)
        except LedgerUnavailableError:
            # The sweep would delete them later, but they count against the quota until then.
            for draft in drafts.values():
                with suppress(LedgerUnavailableError):
                    await draft.discard()
            raise
        return {kind: draft.id for kind, draft in drafts.items()}

    async def _fill(self, drafts: dict[str, DraftFile]) -> None:
        batch = self._job.batch
        line: int | None = 0
        while line is not None:
            page = partial(batch_lines.ended_after, self._database, batch.id, line)
            ended, line = await retry("batches", page)
            for kind, succeeded in (("output", True), ("error", False)):
                if its := [e for e in ended if (e.status == "succeeded") == succeeded]:
                    if kind not in drafts:
                        drafts[kind] = await self._store.draft(batch.tenant, limit=None)
                    await drafts[kind].write(b"".join(map(batch_output.encode, its)))
        for draft in drafts.values():
            await draft.finish()


async def stop_lines(database: Database, batch_id: str, status: str) -> None:
    """End all of a batch's unfinished lines, the running ones first."""

    async def stop_all() -> None:
        while await batch_lines.has_unfinished(database, batch_id):
            await batch_lines.stop_running(database, batch_id, status)
            seq: int | None = 0
            while seq is not None:
                seq = await batch_lines.stop_after(database, batch_id, seq, status)
            await asyncio.sleep(_BUSY_SECONDS)

    await retry("batches", stop_all)
