"""Apply an open batch's stored filters to its lines as they are admitted.

A bulk cancel or erase stores the filters (`ledger.batches.bulk_actions`). Each line that matches
one gets a tombstone, which makes admission cancel it or drop it.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any
from uuid import UUID

from queue_service.ledger.db.database import columns
from queue_service.ledger.queue import batch_counts
from queue_service.ledger.queue.labels import label, labels_of
from queue_service.protocol import ids
from queue_service.protocol.request import Request

_FILTERS = "SELECT batch_id, kind, labels FROM ledger.line_filters WHERE batch_id = ANY ($1)"


# An erased line never ends, so it is counted as failed here.
_WRITE_TOMBSTONES = f"""
    WITH given AS (
        SELECT * FROM unnest($1::uuid[], $2::text[], $3::text[], $4::text[])
             AS g (id, tenant, batch_id, kind)
    ), written AS (
        INSERT INTO ledger.tombstones (id, tenant, kind, kept_until)
        SELECT id, tenant, kind, now() + $5 * interval '1 second' FROM given
        WHERE id NOT IN (SELECT id FROM ledger.requests WHERE id = ANY ($1))
        ON CONFLICT DO NOTHING RETURNING id
    ), erased AS (
        SELECT batch_id, kind AS status, NULL::int[] AS usage FROM given
        WHERE kind = 'erased' AND id IN (SELECT id FROM written)
    )
    {batch_counts.count_lines("erased", after="written")}
"""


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
        its = field_labels(model=line.model, custom_id=line.custom_id)
        its.update(labels_of(line.tenant, line.metadata or b"{}"))
        near = (each for first in (None, *its) for each in filters.get((line.batch_id, first), ()))
        if kinds := {kind for kind, labels in near if its.issuperset(labels)}:
            kind = "erased" if "erased" in kinds else "cancelled"
            matches.append((ids.to_hex(line.id), line.tenant, line.batch_id, kind))
    if matches:
        await connection.execute(_WRITE_TOMBSTONES, *columns(matches), keep_id)


def field_labels(**fields: str | None) -> set[UUID]:
    """Return labels for request fields. Their empty tenant sets them apart from metadata."""
    return {label("", name, value) for name, value in fields.items() if value is not None}
