"""Create, read, list, cancel and delete batches."""

from dataclasses import asdict, dataclass, fields
from datetime import datetime
from typing import Any, Literal

from queue_service.ledger.batches.batch_lines import id_range
from queue_service.ledger.db.database import Database, Fetcher
from queue_service.ledger.db.notifier import BATCHES
from queue_service.ledger.queue import batch_counts
from queue_service.protocol import ids
from queue_service.protocol.usage import Usage

MAX_OPEN_BATCHES = 10_000
"""The limit per tenant."""

ANY_ENDPOINT = "any"

State = Literal[
    "validating",
    "in_progress",
    "finalizing",
    "cancelling",
    "completed",
    "failed",
    "expired",
    "cancelled",
]


@dataclass(frozen=True, slots=True, kw_only=True)
class BatchSpec:
    """What a client specifies when it creates a batch."""

    id: str
    tenant: str
    fingerprint: bytes
    endpoint: str
    input_file_id: str
    completion_window: str
    run_order: Literal["prefix", "file"] = "prefix"
    metadata: bytes | None = None
    webhook: str | None = None
    priority: int | None = None
    output_seconds: float | None = None
    retry_of: str | None = None
    only_file_id: str | None = None
    trace: str | None = None
    key_id: str | None = None
    is_message_batch: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class BatchRecord(BatchSpec):
    """A batch's row in the ledger."""

    status: State
    model: str | None
    total: int | None
    errors: bytes | None
    is_overdue: bool
    is_erased: bool
    output_file_id: str | None
    error_file_id: str | None
    created_at: datetime
    expires_at: datetime
    in_progress_at: datetime | None
    finalizing_at: datetime | None
    cancelling_at: datetime | None
    ended_at: datetime | None

    @property
    def stop(self) -> Literal["cancelled", "expired"] | None:
        """The end state for its unfinished lines, if the batch is stopped early."""
        return "cancelled" if self.cancelling_at else "expired" if self.is_overdue else None


@dataclass(frozen=True, slots=True, kw_only=True)
class BatchReport:
    """A batch with its progress, usage and recent rates."""

    batch: BatchRecord
    completed: int
    failed: int
    usage: Usage
    lines_per_second: float
    tokens_per_second: float


class TooManyBatchesError(Exception):
    """The tenant has too many open batches. They are limited because the worker polls them all."""


_SPEC_FIELDS = [field.name for field in fields(BatchSpec)]
_RECORD_FIELDS = [field.name for field in fields(BatchRecord)]
COLUMNS = ", ".join(_RECORD_FIELDS)

_CREATE = f"""
    WITH made AS (
        INSERT INTO ledger.batches ({", ".join(_SPEC_FIELDS)}, status, created_at, expires_at)
        SELECT {", ".join(f"${n + 3}" for n in range(len(_SPEC_FIELDS)))},
               'validating', now(), now() + $2 * interval '1 second'
        WHERE (SELECT count(*) FROM ledger.batches WHERE tenant = $1 AND ended_at IS NULL)
              < {MAX_OPEN_BATCHES}
        ON CONFLICT (id) DO NOTHING
        RETURNING *, pg_notify('{BATCHES}', '')
    )
"""


def _reports(rows: str) -> str:
    return f"""
        SELECT {COLUMNS}, t.*,
               coalesce((completed + failed - earlier_sample[2]) / seconds, 0) AS lines_per_second,
               coalesce((output_tokens - earlier_sample[3]) / seconds, 0) AS tokens_per_second
        FROM {rows} b, LATERAL ({batch_counts.totals("b.id")}) t,
             greatest(extract(epoch FROM now())::float8 - earlier_sample[1], 0.001) AS seconds
        ORDER BY b.seq DESC
    """


_ONE = _reports("(SELECT * FROM ledger.batches WHERE id = $1 AND (tenant = $2) IS TRUE)")

_PAGE = _reports("""(
    SELECT * FROM ledger.batches WHERE tenant = $1 AND seq < coalesce(
        (SELECT seq FROM ledger.batches WHERE id = $2), 9223372036854775807
    ) ORDER BY tenant DESC, seq DESC LIMIT $3
)""")

_MESSAGE_BATCHES = {
    is_newer: _reports(f"""(
        SELECT * FROM ledger.batches WHERE tenant = $1 AND is_message_batch AND (
            seq {">" if is_newer else "<"} (SELECT seq FROM ledger.batches WHERE id = $2)
        ) IS NOT FALSE ORDER BY seq {"ASC" if is_newer else "DESC"} LIMIT $3
    )""")
    for is_newer in (False, True)
}

# If no line is admitted yet, none will be: clearing the claim fences the validating worker.
_CANCEL = f"""
    UPDATE ledger.batches
    SET status = 'cancelling', cancelling_at = now(), is_loaded = is_loaded OR total IS NULL,
        claim = CASE WHEN total IS NOT NULL THEN claim END,
        lease_until = CASE WHEN total IS NOT NULL THEN lease_until END
    WHERE id = ANY ($1) AND tenant = $2 AND status IN ('validating', 'in_progress')
    RETURNING pg_notify('{BATCHES}', '')
"""

# A batch stays until its lines' ids are gone, because reusing its idempotency key would produce the
# same batch id and line ids again.
_DELETE_OLD = f"""
    WITH gone AS (
        DELETE FROM ledger.batches WHERE id = ANY (ARRAY(
            SELECT id FROM ledger.batches b WHERE ended_at <= now() - $1 * interval '1 second'
              AND NOT EXISTS (SELECT FROM ledger.outbox WHERE batch_id = b.id)
              AND NOT EXISTS (SELECT FROM ledger.requests WHERE batch_id = b.id)
              AND NOT EXISTS (SELECT FROM ledger.tombstones WHERE {id_range("b.id")})
            ORDER BY ended_at LIMIT 500 FOR UPDATE SKIP LOCKED
        ))
        RETURNING id
    ), uncounted AS (DELETE FROM ledger.tallies WHERE batch_id = ANY (ARRAY(SELECT id FROM gone))),
    resumed AS (DELETE FROM ledger.pauses WHERE batch_id = ANY (ARRAY(SELECT id FROM gone)))
    SELECT id FROM gone
"""


async def create(database: Database, spec: BatchSpec, seconds: float) -> BatchReport:
    """Create a batch, or return the existing one with the same id."""
    given = (spec.tenant, seconds, *asdict(spec).values())
    if rows := await database.fetch(_CREATE + _reports("made"), *given):
        return _to_report(rows[0])
    if (first := await find(database, spec.tenant, spec.id)) is None:
        raise TooManyBatchesError
    return first


async def find(database: Database, tenant: str, batch_id: str) -> BatchReport | None:
    rows = await database.fetch(_ONE, batch_id, tenant) if ids.is_batch_id(batch_id) else []
    return _to_report(rows[0]) if rows else None


async def listing(
    database: Database, tenant: str, after: str | None, limit: int
) -> list[BatchReport]:
    """List the tenant's batches, newest first, starting after the batch `after`."""
    return [_to_report(row) for row in await database.fetch(_PAGE, tenant, after, limit)]


async def message_batches(
    database: Database, tenant: str, cursor: str | None, limit: int, *, newer: bool
) -> list[BatchReport]:
    """List those of Anthropic's API that are next to the batch `cursor`, newest first."""
    rows = await database.fetch(_MESSAGE_BATCHES[newer], tenant, cursor, limit)
    return list(map(_to_report, rows))


async def unlist_message_batch(database: Database, batch_id: str) -> None:
    statement = "UPDATE ledger.batches SET is_message_batch = false WHERE id = $1"
    await database.fetch(statement, batch_id)


async def cancel(database: Database, tenant: str, batch_id: str) -> None:
    """Cancel a batch. One whose lines have all ended is unchanged."""
    if ids.is_batch_id(batch_id):
        await cancel_many(database, tenant, [batch_id])


async def cancel_many(through: Fetcher, tenant: str, batch_ids: list[str]) -> None:
    if batch_ids:
        await through.fetch(_CANCEL, batch_ids, tenant)


async def delete_old(database: Database, age: float) -> None:
    """Delete batches that ended `age` seconds ago and that no other row refers to."""
    while await database.fetch(_DELETE_OLD, age):
        pass


def to_batch(row: Any) -> BatchRecord:
    return BatchRecord(**{name: row[name] for name in _RECORD_FIELDS})


def _to_report(row: Any) -> BatchReport:
    figures = ("completed", "failed", "lines_per_second", "tokens_per_second")
    usage = Usage(*(row[name] for name in Usage._fields))
    return BatchReport(batch=to_batch(row), usage=usage, **{name: row[name] for name in figures})
