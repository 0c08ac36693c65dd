"""Apply a bulk cancel or erase to the lines of open batches that are not admitted yet.

Those lines exist only in the batch's file, so a search of the ledger misses them. If the selector
matches every line, the batch itself is cancelled. Otherwise the selector is stored as a filter,
which `ledger.queue.line_filters` applies at admission. Filters are written and read under the
admission lock, so each line either meets the filter or is in the ledger when the search begins.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple
from uuid import UUID

from queue_service.ledger.batches import batches
from queue_service.ledger.db.database import ADMISSION_LOCK, Database, columns
from queue_service.ledger.queue import batch_counts
from queue_service.ledger.queue.counters import COUNTED
from queue_service.ledger.queue.labels import label, labels_of
from queue_service.protocol import ids
from queue_service.protocol.request import Request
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

_FILTERS = "SELECT batch_id, kind, labels FROM ledger.line_filters WHERE batch_id = ANY ($1)"

# An erased line never ends, so it is counted as failed here.
_LAY_TOMBSTONES = f"""
    WITH given AS (
        SELECT * FROM unnest($1::uuid[], $2::text[], $3::text[], $4::text[])
             AS g (id, tenant, batch_id, kind)
    ), laid AS (
        INSERT INTO ledger.tombstones (id, tenant, kind, kept_until)
        SELECT id, tenant, kind, now() + $5 * interval '1 second' FROM given
        WHERE id NOT IN (SELECT id FROM ledger.requests WHERE id = ANY ($1))
        ON CONFLICT DO NOTHING RETURNING id
    ), erased AS (
        SELECT batch_id, kind AS status, NULL::int[] AS usage FROM given
        WHERE kind = 'erased' AND id IN (SELECT id FROM laid)
    )
    {batch_counts.tally("erased", after="laid")}
"""


class Reached(NamedTuple):
    """What a bulk action did to open batches."""

    stopped: list[str]
    """The batches that were cancelled as a whole."""
    lines: int
    """How many affected lines the search of the ledger will not count."""


async def reach_batches(
    database: Database, tenant: str, selector: Selector, kind: Kind, *, dry_run: bool
) -> Reached:
    """Cancel or filter each open batch that may have lines which the selector matches."""
    states = selector.status or ("queued", "running")
    if "queued" not in states:
        return Reached([], 0)
    labels = {label(tenant, key, value) for key, value in (selector.metadata or {}).items()}
    labels |= _field_labels(custom_id=selector.custom_id)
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
            await _add(connection, mixed, kind, labels | _field_labels(model=selector.model))
            if kind == "erased" or not whole:
                await _add(connection, of_model, kind, labels)
            if kind == "erased":
                await connection.execute(_MARK_ERASED, [b["id"] for b in whole])
    if whole and kind == "cancelled" and not dry_run:
        return Reached(stopped, sum(b["unfinished"] for b in whole))
    unadmitted = (b["unfinished"] - b["in_queue"] for b in of_model if not b["is_loaded"])
    return Reached(stopped, 0 if labels else sum(unadmitted))


async def apply(connection: Any, requests: Sequence[Request], keep_id: float) -> None:
    """Write a tombstone for each line that a filter matches, in the admitting transaction."""
    if not (lines := [request for request in requests if request.batch_id]):
        return
    rows = await connection.fetch(_FILTERS, list({line.batch_id for line in lines}))
    # Index filters by their first label: a tenant may have cancelled thousands of single lines.
    filters = defaultdict(list)
    for batch_id, kind, labels in rows:
        filters[batch_id, labels[0] if labels else None].append((kind, labels))
    matches = []
    for line in lines if filters else ():
        its = _field_labels(model=line.model, custom_id=line.custom_id)
        its.update(labels_of(line.tenant, line.metadata or b"{}"))
        near = (each for first in (None, *its) for each in filters.get((line.batch_id, first), ()))
        if kinds := {kind for kind, labels in near if its.issuperset(labels)}:
            kind = "erased" if "erased" in kinds else "cancelled"
            matches.append((ids.to_hex(line.id), line.tenant, line.batch_id, kind))
    if matches:
        await connection.execute(_LAY_TOMBSTONES, *columns(matches), keep_id)


async def _add(connection: Any, found: list[Any], kind: Kind, labels: set[UUID]) -> None:
    if loading := [batch["id"] for batch in found if not batch["is_loaded"]]:
        await connection.execute(_ADD, loading, kind, sorted(labels))


def _field_labels(**fields: str | None) -> set[UUID]:
    """Return labels for request fields. They use an empty tenant, so no metadata label equals one."""
    return {label("", name, value) for name, value in fields.items() if value is not None}
