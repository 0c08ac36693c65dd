"""Apply a bulk cancel or erase to the lines of open batches that are not admitted yet.

Those lines exist only in the batch's file, so a search of the ledger misses them. If the selector
matches every line, the batch itself is cancelled. Otherwise the selector is stored as a filter,
which `ledger.queue.line_filters` applies at admission. Filters are written and read under the
admission lock, so each line either meets the filter or is in the ledger when the search begins.
"""

from typing import Any, Literal, NamedTuple
from uuid import UUID

from queue_service.ledger.batches import batches
from queue_service.ledger.db.database import ADMISSION_LOCK, Database
from queue_service.ledger.queue import batch_counts
from queue_service.ledger.queue.counters import COUNTED
from queue_service.ledger.queue.labels import label
from queue_service.ledger.queue.line_filters import field_labels
from queue_service.protocol.selector import Selector

Kind = Literal["cancelled", "erased"]

# A line has its batch's creation time.
_OPEN = f"""
    WITH queued (id, in_queue) AS MATERIALIZED (
        SELECT batch_id, sum(unfinished)::bigint FROM {COUNTED} WHERE tenant = $1 GROUP BY batch_id
    )
    SELECT id, model, is_loaded, is_erased, status IN ('validating', 'in_progress') AS is_running,
           coalesce(total, 0) - completed - failed AS unfinished, coalesce(in_queue, 0) AS in_queue
    FROM ledger.batches b LEFT JOIN queued USING (id), LATERAL ({batch_counts.totals("b.id")}) t
    WHERE tenant = $1 AND ended_at IS NULL AND (id = $2) IS NOT FALSE
      AND (model = $3) IS NOT FALSE
      AND (created_at >= $4) IS NOT FALSE AND (created_at < $5) IS NOT FALSE
    ORDER BY seq
"""

_ADD = """
    INSERT INTO ledger.line_filters (batch_id, kind, labels)
    SELECT unnest($1::text[]), $2, $3::uuid[] ON CONFLICT DO NOTHING
"""

_MARK_ERASED = "UPDATE ledger.batches SET is_erased = true WHERE id = ANY ($1)"


class Affected(NamedTuple):
    """What a bulk action did to open batches."""

    stopped: list[str]
    """The batches that were cancelled as a whole."""
    lines: int
    """How many affected lines the search of the ledger will not count."""


async def apply_to_open_batches(
    database: Database, tenant: str, selector: Selector, kind: Kind, *, dry_run: bool
) -> Affected:
    """Cancel or filter each open batch that may have lines which the selector matches."""
    states = selector.status or ("queued", "running")
    if "queued" not in states:
        return Affected([], 0)
    labels = {label(tenant, key, value) for key, value in (selector.metadata or {}).items()}
    labels |= field_labels(custom_id=selector.custom_id)
    bounds = (selector.batch, selector.model, selector.created_after, selector.created_before)
    async with database.transaction(ADMISSION_LOCK) as connection:
        found = await connection.fetch(_OPEN, tenant, *bounds)
        found = [b for b in found if b["is_running"] or (kind == "erased" and not b["is_erased"])]
        of_model = [b for b in found if selector.model in (None, b["model"])]
        # A cancel of the batch would take its lines out of the states that an erase looks for.
        has_all_states = "running" in states if kind == "cancelled" else not selector.status
        whole = of_model if has_all_states and not labels else []
        stopped = [b["id"] for b in whole if b["is_running"]]
        if not dry_run:
            await batches.cancel_many(connection, tenant, stopped)
            # Lines of a cancelled batch are admitted without a model, so only a batch with several
            # models filters by model.
            mixed = [b for b in found if selector.model not in (None, b["model"])]
            await _add(connection, mixed, kind, labels | field_labels(model=selector.model))
            if kind == "erased" or not whole:
                await _add(connection, of_model, kind, labels)
            if kind == "erased":
                await connection.execute(_MARK_ERASED, [b["id"] for b in whole])
    if whole and kind == "cancelled" and not dry_run:
        return Affected(stopped, sum(b["unfinished"] for b in whole))
    unadmitted = (b["unfinished"] - b["in_queue"] for b in of_model if not b["is_loaded"])
    return Affected(stopped, 0 if labels else sum(unadmitted))


async def _add(connection: Any, found: list[Any], kind: Kind, labels: set[UUID]) -> None:
    if loading := [batch["id"] for batch in found if not batch["is_loaded"]]:
        await connection.execute(_ADD, loading, kind, sorted(labels))
