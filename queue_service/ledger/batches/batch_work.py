"""A batch's state changes, which any process can make.

A batch needs two jobs. *Loading* validates its file and admits its lines. *Closing* ends the
remaining lines and writes its output files. Like a request, a job is held under a lease and fenced
by a token, and it can restart from the ledger alone. Between the two jobs no process holds the
batch: replicas run its lines, and `advance` detects when they are done.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from queue_service.ledger.batches.batches import COLUMNS, BatchRecord, to_batch
from queue_service.ledger.db.database import BATCH_END_LOCK, Database
from queue_service.ledger.db.notifier import BATCHES, ENDED
from queue_service.ledger.files import files
from queue_service.ledger.queue import batch_counts
from queue_service.ledger.queue.claims import NEW_TOKEN
from queue_service.ledger.queue.counters import COUNTED
from queue_service.ledger.queue.outbox import DESTINATION

SAMPLE_SECONDS = 15
"""A batch's rates are averaged over one to two of these intervals."""

LATE_CHECK_SECONDS = 600
"""How long after its window a file may still be validated, so its lines reach the error file."""

Kind = Literal["load", "close"]

_NEEDS: dict[Kind, str] = {
    "load": "NOT is_loaded",
    "close": "is_loaded AND status IN ('finalizing', 'cancelling')",
}
_NOW = "extract(epoch FROM now())::float8"
_FENCED = "id = $1 AND claim = $2"
_RELEASED = "claim = NULL, lease_until = NULL"


@dataclass(slots=True)
class Job:
    """A leased job of loading or closing a batch."""

    batch: BatchRecord
    """The batch as of the last lease renewal."""
    token: int
    is_waiting: bool = False
    """Whether loading waits for the tenant's rate, or for room in its backlog."""


def _take(kind: Kind) -> str:
    return f"""
        UPDATE ledger.batches
        SET claim = {NEW_TOKEN}, lease_until = now() + $1 * interval '1 second'
        WHERE id = (
            SELECT id FROM ledger.batches
            WHERE ended_at IS NULL AND {_NEEDS[kind]} AND coalesce(lease_until < now(), true)
              AND id <> ALL ($2::text[]) AND tenant <> ALL ($3::text[])
            ORDER BY seq + 0 LIMIT 1 FOR UPDATE SKIP LOCKED
        )
        RETURNING claim, {COLUMNS}
    """


_RENEW = f"""
    UPDATE ledger.batches SET lease_until = now() + $3 * interval '1 second' WHERE {_FENCED}
    RETURNING {COLUMNS}
"""

_BEGIN = f"""
    UPDATE ledger.batches
    SET status = 'in_progress', in_progress_at = now(), total = $3, model = $4,
        earlier_sample = ARRAY[{_NOW}, 0, 0], later_sample = ARRAY[{_NOW}, 0, 0]
    WHERE {_FENCED} AND status = 'validating'
"""

_LOADED = f"UPDATE ledger.batches SET is_loaded = true, errors = $3, {_RELEASED} WHERE {_FENCED}"

# One snapshot shows both that a batch is loaded and that nothing of it is left in the queue.
_ADVANCE = f"""
    WITH running AS MATERIALIZED (
        SELECT id, expires_at <= now() AS is_late, is_loaded AND id NOT IN (
            SELECT batch_id FROM {COUNTED} GROUP BY batch_id HAVING sum(unfinished) > 0
        ) AS is_done, later_sample[1] + {SAMPLE_SECONDS} <= {_NOW} AS wants_sample
        FROM ledger.batches WHERE ended_at IS NULL AND status = 'in_progress'
    ), due AS MATERIALIZED (
        SELECT r.*, is_done OR is_late AS is_over FROM running r, LATERAL (
            SELECT FROM ledger.batches WHERE id = r.id AND status = 'in_progress'
            FOR UPDATE SKIP LOCKED
        ) held WHERE is_done OR is_late OR wants_sample
    ), moved AS (
        UPDATE ledger.batches b
        SET status = CASE WHEN is_over THEN 'finalizing' ELSE status END,
            finalizing_at = CASE WHEN is_over THEN now() END, is_overdue = is_late AND NOT is_done,
            earlier_sample = later_sample,
            later_sample = ARRAY[{_NOW}, completed + failed, output_tokens]
        FROM due, LATERAL ({batch_counts.totals("due.id")}) t
        WHERE b.id = ANY (ARRAY(SELECT id FROM due)) AND b.id = due.id
    )
    SELECT count(*), (SELECT pg_notify('{BATCHES}', '') FROM due WHERE is_over LIMIT 1) FROM running
"""

# As in a cancel, clearing the claim fences the worker that is validating the file.
_GIVE_UP_UNCHECKED = f"""
    UPDATE ledger.batches
    SET status = 'finalizing', finalizing_at = now(), is_overdue = true, is_loaded = true,
        {_RELEASED}
    WHERE id = ANY (ARRAY(
        SELECT id FROM ledger.batches WHERE ended_at IS NULL AND status = 'validating'
          AND expires_at <= now() - interval '{LATE_CHECK_SECONDS} seconds'
        FOR UPDATE SKIP LOCKED
    ))
"""

_END = f"""
    WITH ended AS (
        UPDATE ledger.batches
        SET status = $3, ended_at = now(), errors = coalesce($4, errors), {_RELEASED},
            output_file_id = CASE WHEN NOT is_erased THEN $5 END,
            error_file_id = CASE WHEN NOT is_erased THEN $6 END
        WHERE {_FENCED}
        RETURNING id, tenant, webhook, is_erased
    ), enqueued AS (
        INSERT INTO ledger.outbox (batch_id, kind, destination)
        SELECT id, 'webhook', {DESTINATION} FROM ended WHERE webhook IS NOT NULL
    ), unfiltered AS (DELETE FROM ledger.line_filters WHERE batch_id = (SELECT id FROM ended))
    SELECT is_erased, pg_notify('{ENDED}', '') FROM ended
"""


async def any_open(database: Database) -> bool:
    statement = "SELECT FROM ledger.batches WHERE ended_at IS NULL ORDER BY tenant LIMIT 1"
    return bool(await database.fetch(statement))


async def take(
    database: Database,
    kind: Kind,
    seconds: float,
    *,
    held: Collection[str] = (),
    full_tenants: Collection[str] = (),
) -> Job | None:
    """Lease the oldest batch that needs this kind of job and is not leased."""
    rows = await database.fetch(_take(kind), seconds, list(held), list(full_tenants))
    return Job(to_batch(rows[0]), rows[0]["claim"]) if rows else None


async def renew(database: Database, job: Job, seconds: float) -> bool:
    """Renew the lease, and return whether the caller still holds the job."""
    if rows := await database.fetch(_RENEW, job.batch.id, job.token, seconds):
        job.batch = to_batch(rows[0])
    return bool(rows)


async def begin(database: Database, job: Job, total: int, model: str | None) -> bool:
    """Record that the file is valid. Return whether the caller still holds the job."""
    await database.fetch(_BEGIN, job.batch.id, job.token, total, model)
    ours = f"SELECT FROM ledger.batches WHERE {_FENCED}"
    return bool(await database.fetch(ours, job.batch.id, job.token))


async def mark_mixed(database: Database, job: Job) -> None:
    """Record that the batch's lines have more than one model."""
    statement = f"UPDATE ledger.batches SET model = NULL WHERE {_FENCED}"
    await database.fetch(statement, job.batch.id, job.token)


async def fail(database: Database, job: Job, errors: bytes) -> None:
    await database.fetch(_END, job.batch.id, job.token, "failed", errors, None, None)


async def mark_loaded(database: Database, job: Job, errors: bytes | None = None) -> None:
    await database.fetch(_LOADED, job.batch.id, job.token, errors)


async def advance(database: Database) -> int:
    """Finalize batches that are done or overdue, and sample the others. Return how many ran."""
    await database.fetch(_GIVE_UP_UNCHECKED)
    [row] = await database.fetch(_ADVANCE)
    return int(row["count"])


async def end(database: Database, job: Job, written: Mapping[str, str], seconds: float) -> None:
    """End a batch and publish its files, atomically.

    `written` maps `output` and `error` to file ids.
    """
    batch = job.batch
    status = batch.stop or ("failed" if batch.errors else "completed")
    outcome = (status, None, written.get("output"), written.get("error"))
    async with database.transaction(BATCH_END_LOCK) as connection:
        if not (ended := await connection.fetchrow(_END, batch.id, job.token, *outcome)):
            return
        for kind, file_id in written.items():
            if ended["is_erased"]:  # It was erased while its files were being written.
                await files.discard(connection, file_id)
            else:
                name = f"{batch.id}_{kind}.jsonl"
                await files.publish(
                    connection, file_id, purpose="batch_output", filename=name, seconds=seconds
                )
